package aten

// Signature is all that a rule or a trace is shown of a call, and so all that its template can depend
// on. A memo's key is the encoding of the whole Signature.
type Signature struct {
	// Args has zero for each number that is passed at run time.
	Args
	// Branch is what the rule's Branching function gave.
	Branch int
}

// Take makes s the signature of a call, and reuses the memory of the last. A trace depends on every
// number, so none is left out for it.
func (s *Signature) Take(args Args, forTrace bool) {
	values := append(s.Values[:0], args.Values...)
	*s = Signature{Args: args}
	s.Values = values
	if forTrace {
		return
	}
	for i := range values {
		if arg := &values[i]; args.Op.Params[i].varies {
			arg.Int, arg.Float, arg.Imag = 0, 0, 0
		}
	}
	s.Branch = args.Op.Rule.BranchOf(args)
}

// BranchOf returns the one part of a call's signature that depends on its run-time numbers.
func (r *Rule) BranchOf(args Args) int {
	if r.branch == nil {
		return 0
	}
	return r.branch(args)
}

// Varies reports whether a signature leaves out the number in an argument. The rule of a foreach op
// is shown one item of each list, so there this holds for the items too.
func (op *Op) Varies(position int, arg *Arg) bool {
	return op.Params[position].varies && (arg.IsNumber() || op.Foreach)
}

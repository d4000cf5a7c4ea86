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
	if branch := args.Op.Rule.branch; branch != nil {
		s.Branch = branch(args)
	}
}

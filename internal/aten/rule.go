// Package aten is the toolkit with which rules are written. A rule builds the IR of one ATen op from a
// Call, and this package gives it its overloads, its in-place, out= and foreach forms, type promotion
// and strides. The rules themselves are in package rules, which a program must import to have any.
//
// A rule runs once for each signature, and yields a Template that later calls reuse. So it may read
// only what the signature holds: dtypes, sizes, strides, and arguments that do not vary.
//
// A rule need not word PyTorch's errors. It only has to refuse what PyTorch refuses, with
// Call.Require or by giving a primitive operands that do not fit: the shim then has the CPU kernel
// raise its own exception. Any other panic is an internal error, unless the CPU kernel raises too.
package aten

import (
	"maps"
	"slices"
	"strings"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
)

// Rule builds the kernels of every overload of one op.
type Rule struct {
	names   []string
	build   func(c *Call) []hlo.Value
	measure func(c *Call) hlo.Value
	bound   func(c *Call) []int
	branch  func(Args) int
	// standIns gives the sizes at which a callee's arguments are traced.
	standIns func(Args) map[string][]int
	// varying and fixed name the exceptions to the default: floats and Scalars vary, and ints do not.
	varying, fixed          []string
	foreach, heavy, joining bool
}

// rules is keyed by ATen names without their namespace, and ownRules by the full names of this backend's ops.
var rules, ownRules = map[string]*Rule{}, map[string]*Rule{}

// RegisterN registers a rule with any number of results, under each of the space-separated names.
// The zero Value stands for an undefined tensor.
func RegisterN(names string, build func(c *Call) []hlo.Value) *Rule {
	r := &Rule{names: strings.Fields(names), build: build}
	for _, name := range r.names {
		if rules[name] != nil {
			panic("aten: two rules for " + name)
		}
		rules[name] = r
	}
	return r
}

// Register registers a rule with one result. If the rule widened its operands with OpMath or Promote,
// the result is rounded back.
func Register(names string, build func(c *Call) hlo.Value) *Rule {
	return RegisterN(names, func(c *Call) []hlo.Value { return []hlo.Value{c.Narrowed(build(c))} })
}

// RegisterOwn registers the rule of an op that this backend defines or hooks itself, by its name with the
// namespace. RuleNames leaves such an op out, so the shim does not register its overloads.
func RegisterOwn(name string, build func(c *Call) []hlo.Value) *Rule {
	ownRules[name] = &Rule{names: []string{}, build: build}
	return ownRules[name]
}

// Varying makes int arguments run-time numbers, to be read with Call.Scalar or Call.Derive.
func (r *Rule) Varying(names ...string) *Rule {
	r.varying = names
	return r
}

// Fixed puts the values of float or Scalar arguments in the signature, to be read with Call.Float.
// Each new value compiles again, so it suits only those that choose a formula, such as a norm's order.
func (r *Rule) Fixed(names ...string) *Rule {
	r.fixed = names
	return r
}

// Branching adds to the signature one number that is derived from varying arguments: a special case
// of an exponent, say, or the length of a range. The rule reads it with Call.Branch.
func (r *Rule) Branching(branch func(Args) int) *Rule {
	r.branch = branch
	return r
}

// Measuring is for ops whose sizes depend on data. The integers that measure computes are read to
// the host before the rule runs, and it gets them from Call.Measured. The zero Value skips the read.
func (r *Rule) Measuring(measure func(c *Call) hlo.Value) *Rule {
	r.measure = measure
	return r
}

// AtMost gives the largest that each measured size can be, which a dry run takes in its place.
// Without it, a dry run measures zeros.
func (r *Rule) AtMost(bound func(c *Call) []int) *Rule {
	r.bound = bound
	return r
}

// Foreach lets the rule serve the op's _foreach_ forms. Their arguments have other names, so the
// rule must take all but self by position.
func (r *Rule) Foreach() *Rule {
	r.foreach = true
	return r
}

// Heavy marks a matmul or a convolution. A cut before it loses little fusion, and it has the user's precision.
func (r *Rule) Heavy() *Rule {
	r.heavy = true
	return r
}

func (r *Rule) IsHeavy() bool { return r.heavy }

// Joining marks an op that joins a list of tensors along a dimension, its two arguments. A long list is joined in chunks.
func (r *Rule) Joining() *Rule {
	r.joining = true
	return r
}

func (r *Rule) IsJoining() bool { return r.joining }

// Measures reports whether the rule has a measuring part.
func (r *Rule) Measures() bool { return r.measure != nil }

const foreachPrefix = "_foreach_"

func (op *Op) bindRule() {
	name, isAten := strings.CutPrefix(op.Family(), "aten::")
	r := rules[name]
	if element, isForeach := strings.CutPrefix(name, foreachPrefix); isForeach && r == nil && rules[element] != nil && rules[element].foreach {
		r = rules[element]
	}
	if own := ownRules[op.Name]; own != nil || !isAten {
		r = own
	}
	op.Kind = tape.NewOpKind(op.Name, r != nil && r.heavy, strings.HasPrefix(name, foreachPrefix))
	if r == nil || r.standIns != nil {
		op.Caller = r
		return
	}
	op.Rule, op.Foreach = r, strings.HasPrefix(name, foreachPrefix)
	for i := range op.Params {
		p := &op.Params[i]
		isNumber := slices.Contains([]string{"Scalar", "float", "Tensor"}, strings.TrimSuffix(p.Type, "?")) ||
			p.Type == "Scalar[]" && op.Foreach
		p.varies = isNumber && !slices.Contains(r.fixed, p.Name) || slices.Contains(r.varying, p.Name)
	}
}

// RuleNames lists the names under which rules are registered.
func RuleNames() []string { return slices.Sorted(maps.Keys(rules)) }

// ServedNames lists, without overloads, every ATen name that a rule may serve.
func ServedNames() (names []string) {
	for _, name := range RuleNames() {
		names = append(names, name, name+"_")
		if rules[name].foreach {
			names = append(names, foreachPrefix+name, foreachPrefix+name+"_")
		}
	}
	return names
}

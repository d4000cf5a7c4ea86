package aten

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Calling is for the rule of an op that takes a function from the user, as flex attention does. Python
// traces that function in the place of a decomposition, and the rule then gets it from Call.Callee.
//
// The op declares the function's own inputs among its arguments, and callers pass placeholders for them.
// standIns gives their sizes, by name. As for any trace, every number is a part of the signature.
func (r *Rule) Calling(standIns func(Args) map[string][]int) *Rule {
	r.standIns = standIns
	return r
}

// StandIns returns the sizes at which the inputs of the rule's callee are to be traced.
func (r *Rule) StandIns(args Args) map[string][]int { return r.standIns(args) }

// LowerCaller runs the rule of an op whose callee has been traced.
func LowerCaller(args Signature, traced *Template) (*Template, *Refusal) {
	return lower(args, args.Op.Caller, func(c *Call) {
		c.traced = traced
		c.finish(args.Op.Caller.build(c))
	})
}

// Callee is a traced function, with the op's tensors and its own numbers bound to it.
type Callee struct {
	call *Call
	// arguments has the zero Value for each input, and inputs has their positions by name.
	arguments []hlo.Value
	inputs    map[string]int
}

// Callee binds the traced function. A rule does that once, outside any loop.
func (c *Call) Callee() *Callee {
	f, standIns := &Callee{call: c, inputs: map[string]int{}}, c.args.Op.Caller.standIns(c.args.Args)
	for i, place := range c.traced.Operands {
		if name := c.args.Op.Params[place.Arg].Name; standIns[name] != nil {
			f.inputs[name], f.arguments = i, append(f.arguments, hlo.Value{})
		} else {
			f.arguments = append(f.arguments, c.load(place))
		}
	}
	traced := c.traced.Kernel
	for _, number := range c.traced.numbers {
		i := len(f.arguments)
		c.Require(traced.Roles[i] == kernel.Number, "the function that it is given may draw no random numbers")
		f.arguments, c.template.numbers = append(f.arguments, c.Input(kernel.Number, traced.Params[i])), append(c.template.numbers, number)
	}
	c.Label.Rules = slices.Concat(c.Label.Rules, traced.Rules)
	return f
}

// Apply builds the function on some inputs. Any that are not given are zeros. failures says of each of the function's
// checks whether it has failed, and must reach Fail.
func (f *Callee) Apply(inputs map[string]hlo.Value) (results, failures []hlo.Value) {
	arguments := slices.Clone(f.arguments)
	for name, i := range f.inputs {
		arguments[i] = inputs[name]
	}
	return f.apply(arguments)
}

// ApplyTo is Apply with other values in the place of one of the op's lists of tensors.
func (f *Callee) ApplyTo(list string, values []hlo.Value) (results, failures []hlo.Value) {
	arguments, position := slices.Clone(f.arguments), f.call.Position(list)
	for i, place := range f.call.traced.Operands {
		if place.Arg == position {
			arguments[i] = values[place.Item]
		}
	}
	return f.apply(arguments)
}

func (f *Callee) apply(arguments []hlo.Value) (results, failures []hlo.Value) {
	c := f.call
	for i, t := range c.traced.Kernel.Params {
		if !arguments[i].Exists() {
			arguments[i] = c.Zeros(t.DType, t.Dims...)
		}
	}
	computed := c.Inline(c.traced.Kernel.Func, arguments...)
	for _, output := range c.traced.Outputs {
		if output.IsComputed() {
			results, computed = append(results, computed[0]), computed[1:]
		} else {
			results = append(results, c.Zeros(output.Type.DType, output.Type.Dims...))
		}
	}
	return results, computed
}

// Results returns the types of the function's results.
func (f *Callee) Results() (types []hlo.Type) {
	for _, output := range f.call.traced.Outputs {
		types = append(types, output.Type)
	}
	return types
}

// Checks returns the number of the function's checks.
func (f *Callee) Checks() int { return len(f.call.traced.Kernel.Checks) }

// Fail is Call.Fail for each of the function's checks.
func (f *Callee) Fail(failures []hlo.Value) {
	for i, check := range f.call.traced.Kernel.Checks {
		f.call.Check(check, failures[i])
	}
}

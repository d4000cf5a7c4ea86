package aten

import (
	"fmt"
	"reflect"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tensor"
)

// Template is all that is needed to record a call with a known signature.
type Template struct {
	Kernel *kernel.Kernel
	// Chain takes the place of Kernel in the template of a large graph.
	Chain *program.Chain
	// Operands says which tensor each of the kernel's operands reads.
	Operands []Place
	Outputs  []Output
	// Pointwise says that each element of the result depends only on those at its own position.
	Pointwise bool
	// Bounds, in the template of a measuring part, holds the most that it can find.
	Bounds []int
	// numbers computes the kernel's other parameters. Nil stands for a random key.
	numbers []func(Args) uint64
	guards  []guard
}

type guard struct {
	passes  func(Args) bool
	refusal *Refusal
}

// Output is one thing that a call returns or writes. Those for which IsComputed is true are the
// kernel's outputs, in order.
type Output struct {
	// Type is zero if the output is Constant, which is None for an undefined tensor.
	Type     hlo.Type
	Strides  []int
	Constant Arg
	// Into, if set, is the argument to write to. An out= argument of another size is resized first.
	Into     *Place
	Returned bool
}

// IsComputed reports whether the output has any elements.
func (o *Output) IsComputed() bool {
	return o.Type.DType != hlo.Invalid && !slices.Contains(o.Type.Dims, 0)
}

// Refusal says why a rule does not serve a call.
type Refusal struct {
	Reason string
	// Invalid means that PyTorch should refuse the call too. Otherwise the next tier may serve it.
	Invalid bool
	// Panicked means that the rule broke down, and did not refuse. That is excused if PyTorch refuses the
	// call. If PyTorch accepts it, the rule has a bug, which a fallback must not hide.
	Panicked bool
}

// Reject refuses the call as one that PyTorch would refuse. Like Decline, it ends the rule.
func Reject(format string, args ...any) {
	panic(&Refusal{Reason: fmt.Sprintf(format, args...), Invalid: true})
}

// Decline passes a valid call on to the next tier.
func Decline(format string, args ...any) { panic(&Refusal{Reason: fmt.Sprintf(format, args...)}) }

// NewBytes returns the size of the tensors that a call makes.
func (t *Template) NewBytes() (bytes int) {
	for i := range t.Outputs {
		if t.Outputs[i].Into == nil {
			bytes += t.Outputs[i].Type.Bytes()
		}
	}
	return bytes
}

// Admit runs the checks that depend on varying arguments.
func (t *Template) Admit(args Args) *Refusal {
	for _, g := range t.guards {
		if !g.passes(args) {
			return g.refusal
		}
	}
	return nil
}

// AppendNumbers appends the bits of the kernel's numbers for one call.
func (t *Template) AppendNumbers(numbers []uint64, args Args, nextKey func() uint64) []uint64 {
	for _, compute := range t.numbers {
		if compute == nil {
			numbers = append(numbers, nextKey())
		} else {
			numbers = append(numbers, compute(args))
		}
	}
	return numbers
}

// Keys returns the number of random keys that a call of the kernel draws.
func (t *Template) Keys() (count int) {
	for _, compute := range t.numbers {
		if compute == nil {
			count++
		}
	}
	return count
}

// Matches reports whether two templates would do the same for a call. It relies on no key.
func (t *Template) Matches(other *Template, args Args) bool {
	// Functions cannot be compared, so what they give for the call is.
	effect := func(t Template) []any {
		refusal, numbers := t.Admit(args), []uint64(nil)
		if refusal == nil {
			numbers = t.AppendNumbers(nil, args, func() uint64 { return 0 })
		}
		t.Kernel, t.Chain, t.numbers, t.guards = nil, nil, nil, nil
		return []any{t, refusal, numbers}
	}
	return t.Kernel.Matches(other.Kernel) && t.Chain.Matches(other.Chain) && reflect.DeepEqual(effect(*t), effect(*other))
}

// Traced returns the template of a fused trace, whose numbers are random keys or else the kept ones.
func Traced(fused program.Call, operands []Place, outputs []Output) *Template {
	t := &Template{Kernel: fused.Kernel, Operands: operands, Outputs: outputs}
	for i, role := range fused.Kernel.Roles[len(operands):] {
		var compute func(Args) uint64
		if role == kernel.Number {
			compute = func(Args) uint64 { return fused.Numbers[i] }
		}
		t.numbers = append(t.numbers, compute)
	}
	return t
}

// Lower runs the op's rule.
func Lower(args Signature) (*Template, *Refusal) {
	return lower(args, args.Op.Rule, func(c *Call) { c.finish(args.Op.Rule.build(c)) })
}

// LowerMeasure runs the measuring part of the op's rule. Its template has one Int64 output, or none.
func LowerMeasure(args Signature) (*Template, *Refusal) {
	return lower(args, args.Op.Rule, func(c *Call) {
		if counts := args.Op.Rule.measure(c); counts.Exists() {
			c.template.Kernel = c.Kernel(counts.Convert(hlo.Int64))
			c.template.Bounds = make([]int, counts.Type().Elements())
			if args.Op.Rule.bound != nil {
				c.template.Bounds = args.Op.Rule.bound(c)
			}
		}
	})
}

func lower(args Signature, rule *Rule, build func(*Call)) (template *Template, refusal *Refusal) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case *Refusal:
			refusal = cause
		case *hlo.ShapeError:
			refusal = &Refusal{Reason: cause.Message, Invalid: true}
		default:
			refusal = &Refusal{Reason: fmt.Sprint(cause), Invalid: true, Panicked: true}
		}
	}()
	args.Args = args.Clone()
	args.Each(func(_ Place, arg *Arg) {
		if arg.Kind == Opaque || arg.Kind == Foreign {
			Decline("no rule takes one of its arguments")
		}
	})
	c := &Call{args: args, loaded: map[Place]hlo.Value{}, operands: map[Place]hlo.Value{}, strides: map[int]func([]int) []int{}, constants: map[int]Arg{}}
	c.Precision, c.Label = args.Precision, kernel.Label{Name: args.Op.Name, Rules: rule.names}
	build(c)
	// A copy, so that the memo does not keep the builder alive.
	built := c.template
	return &built, nil
}

// finish sends each result to a new tensor or to its destination, and builds the kernel.
func (c *Call) finish(results []hlo.Value) {
	op := c.args.Op
	expected := max(len(op.Returns), len(op.destinations))
	if len(results) != expected && !op.ReturnsList() && (len(op.Returns) > 0 || len(results) > 0) {
		Decline("its rule gives %d results, not %d", len(results), expected)
	}
	var computed []hlo.Value
	add := func(output Output, x hlo.Value) {
		if x.Exists() {
			output.Type = x.Type()
		}
		c.template.Outputs = append(c.template.Outputs, output)
		if !output.IsComputed() {
			return
		}
		if into := output.Into; into != nil && c.operands[*into].Exists() && c.operands[*into].Type().Equal(x.Type()) {
			x = c.Restoring(len(computed), x, c.operands[*into])
		}
		computed = append(computed, x)
	}
	for i, x := range results {
		output := Output{Constant: c.constants[i], Into: op.Destination(i), Returned: len(op.Returns) > 0}
		if output.Into != nil {
			x = c.fitted(x, *output.Into)
		}
		if x.Exists() {
			output.Strides = c.resultStrides(i, x.Dims())
		}
		add(output, x)
	}
	for _, u := range c.updates {
		add(Output{Into: &u.place}, c.fitted(u.value, u.place))
	}
	c.template.Kernel, c.template.Pointwise = c.Kernel(computed...), c.pointwise != nil
}

// fitted checks that x may be written to an argument, and gives it that argument's dtype.
func (c *Call) fitted(x hlo.Value, place Place) hlo.Value {
	param, arg := c.args.Op.Params[place.Arg], c.args.In(place)
	if arg.Kind != Tensor {
		Decline("%s is not one tensor", param.Name)
	}
	v := &arg.View
	castable := c.pointwise != nil && Category(v.DType) >= Category(x.DType())
	c.Require(v.DType == x.DType() || castable, "the result is %v, but %s is %v", x.DType(), param.Name, v.DType)
	c.Require(param.Out || slices.Equal(v.Sizes, x.Dims()), "the result has size %v, but %s has %v", x.Dims(), param.Name, v.Sizes)
	c.Require(c.WritesRepeats || !v.Repeats(), "several elements of %s share one place in memory", param.Name)
	return x.Convert(v.DType)
}

func (c *Call) resultStrides(index int, sizes []int) []int {
	switch {
	case c.strides[index] != nil:
		return c.strides[index](sizes)
	case c.pointwise != nil:
		return PointwiseStrides(sizes, c.pointwise)
	}
	return tensor.ContiguousStrides(sizes)
}

package aten

import (
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Call is what a rule sees: the arguments of one signature, and the kernel being built for it.
type Call struct {
	graph.KernelBuilder
	args     Signature
	template Template
	// loaded holds the present value of each argument that the rule has read, and operands the kernel's
	// parameter for each that is a tensor.
	loaded, operands map[Place]hlo.Value

	// narrow is the dtype from which OpMath or Promote widened the operands.
	narrow hlo.DType
	// pointwise holds the operands whose strides the result follows. Such a result may be cast to out=.
	pointwise []*tensor.View
	// strides and constants are keyed by the index of a result.
	strides   map[int]func(sizes []int) []int
	constants map[int]Arg
	updates   []update
	// writesRepeats allows an expanded destination, for an op that writes one value everywhere.
	writesRepeats bool
}

type update struct {
	place Place
	value hlo.Value
}

// Require refuses the call as one that PyTorch would refuse, unless ok.
func (c *Call) Require(ok bool, format string, args ...any) {
	if !ok {
		reject(format, args...)
	}
}

// Has reports whether this overload has the argument, and it is not None.
func (c *Call) Has(name string) bool { return c.args.Get(name).Kind != None }

// IsTensor reports whether the argument is a tensor on the device, rather than a number.
func (c *Call) IsTensor(name string) bool { return c.args.Get(name).Kind == Tensor }

// View returns a tensor's dtype, sizes and strides, without making its elements an operand.
func (c *Call) View(name string) *tensor.View { return &c.args.At(c.position(name)).View }

func (c *Call) position(name string) int {
	if !c.Has(name) {
		decline("its rule needs the argument %s", name)
	}
	return c.args.Op.position(name)
}

// Tensor returns a tensor argument. A number in its place becomes a scalar.
func (c *Call) Tensor(name string) hlo.Value { return c.load(Place{c.position(name), -1}) }

// Optional is Tensor, but returns the zero Value for None.
func (c *Call) Optional(name string) hlo.Value {
	if !c.Has(name) {
		return hlo.Value{}
	}
	return c.Tensor(name)
}

// Tensors returns a list of tensors, with the zero Value for each None.
func (c *Call) Tensors(name string) []hlo.Value {
	position := c.position(name)
	values := make([]hlo.Value, len(c.args.At(position).Items))
	for i, item := range c.args.At(position).Items {
		if item.Kind != None {
			values[i] = c.load(Place{position, i})
		}
	}
	return values
}

// Item returns one tensor of a list argument.
func (c *Call) Item(name string, index int) hlo.Value {
	c.Require(index < len(c.args.Get(name).Items), "the list %s is too short", name)
	return c.load(Place{c.position(name), index})
}

// Views is View for a list of tensors.
func (c *Call) Views(name string) (views []*tensor.View) {
	items := c.args.At(c.position(name)).Items
	for i := range items {
		views = append(views, &items[i].View)
	}
	return views
}

func (c *Call) load(place Place) hlo.Value {
	x, known := c.loaded[place]
	switch arg := c.args.In(place); {
	case known:
	case arg.Kind != Tensor:
		x = c.loadAs(place, arg.DType())
	case arg.View.IsEmpty():
		x = c.Zeros(arg.View.DType, arg.View.Sizes...)
	default:
		x = c.Input(graph.Operand, arg.View.Type())
		c.operands[place], c.template.Operands = x, append(c.template.Operands, place)
	}
	c.loaded[place] = x
	return x
}

// loadAs converts a tensor on the device, and a number on the host.
func (c *Call) loadAs(place Place, dtype hlo.DType) hlo.Value {
	if c.args.In(place).Kind == Tensor {
		return c.load(place).Convert(dtype)
	}
	c.Require(c.args.In(place).IsNumber(), "argument %d is neither a tensor nor a number", place.Arg)
	return c.Derive(dtype, func(a Args) Arg { return *a.In(place) })
}

// OpMath returns a float or complex tensor in the dtype that PyTorch computes in. All tensors
// taken this way must have one dtype, to which a rule's single result is rounded back.
func (c *Call) OpMath(name string) hlo.Value {
	x := c.Tensor(name)
	c.Require(x.DType().IsInexact() && !x.DType().IsFloat8(), "%s cannot be %v", name, x.DType())
	c.Require(c.narrow == hlo.Invalid || c.narrow == x.DType(), "%s is %v, not %v", name, x.DType(), c.narrow)
	c.narrow = x.DType()
	return widened(x)
}

// RealOpMath is OpMath for ops that take no complex numbers.
func (c *Call) RealOpMath(name string) hlo.Value {
	x := c.OpMath(name)
	c.Require(x.DType().IsFloat(), "%s cannot be complex", name)
	return x
}

func widened(x hlo.Value) hlo.Value { return x.Convert(opMath(x.DType())) }

// Narrowed rounds a result back to the dtype from which the operands were widened.
func (c *Call) Narrowed(x hlo.Value) hlo.Value {
	if x.Exists() && x.DType() == opMath(c.narrow) {
		return x.Convert(c.narrow)
	}
	return x
}

func allNarrowed(c *Call, results ...hlo.Value) []hlo.Value {
	for i, x := range results {
		results[i] = c.Narrowed(x)
	}
	return results
}

// wanted rounds the gradients that output_mask asks for, and leaves the others undefined.
func wanted(c *Call, gradients ...hlo.Value) []hlo.Value {
	for i, asked := range c.Ints("output_mask") {
		if gradients[i] = c.Narrowed(gradients[i]); asked == 0 {
			gradients[i] = hlo.Value{}
		}
	}
	return gradients
}

// static returns an argument whose value the signature holds.
func (c *Call) static(name string) *Arg {
	position := c.position(name)
	if c.args.Op.Params[position].varies {
		panic("the rule reads " + name + ", which varies")
	}
	return c.args.At(position)
}

func (c *Call) Int(name string) int { return c.static(name).AsInt() }

// Float returns a number that the rule has declared Fixed.
func (c *Call) Float(name string) float64 { return c.static(name).AsFloat() }

// Bool, Ints and String return their zero value for None.
func (c *Call) Bool(name string) bool     { return c.Has(name) && c.Int(name) != 0 }
func (c *Call) Ints(name string) []int    { return c.args.Get(name).Ints }
func (c *Call) String(name string) string { return c.args.Get(name).Text }

// IntsOf returns a list of count ints, which may have been given as one.
func (c *Call) IntsOf(name string, count int) []int {
	items := c.Ints(name)
	if len(items) == 1 {
		return hlo.Repeat(items[0], count)
	}
	c.Require(len(items) == count, "%s must have %d entries", name, count)
	return items
}

// DType returns the dtype that the call asks for, by its dtype or out= argument, or else fallback.
func (c *Call) DType(fallback hlo.DType) hlo.DType {
	if c.Has("dtype") {
		if fallback = DTypeOf(c.Int("dtype")); fallback == hlo.Invalid {
			decline("XLA lacks the dtype")
		}
	} else if places := c.args.Op.destinations; len(places) > 0 {
		return c.args.At(places[0]).View.DType
	}
	return fallback
}

// DefaultDType is torch.get_default_dtype().
func (c *Call) DefaultDType() hlo.DType { return c.args.DefaultDType }

// Branch returns the number that the rule's Branching function gave.
func (c *Call) Branch() int { return c.args.Branch }

// Measured returns what the rule's Measuring function found.
func (c *Call) Measured() []int { return c.args.Measured }

// wrapDim resolves a negative dimension. As in PyTorch, a scalar counts as having one dimension.
func wrapDim(dim, rank int) int {
	if rank = max(rank, 1); dim < -rank || dim >= rank {
		reject("dimension %d is out of range for rank %d", dim, rank)
	}
	return (dim + rank) % rank
}

// Dim returns a dimension argument for a tensor of the given rank.
func (c *Call) Dim(name string, rank int) int { return wrapDim(c.Int(name), rank) }

// Dims returns an argument that is one dimension or a list of distinct ones. A scalar has none.
func (c *Call) Dims(name string, rank int) (dims []int) {
	given := c.Ints(name)
	if c.args.Get(name).Kind == Int {
		given = []int{c.Int(name)}
	}
	for _, dim := range given {
		c.Require(!slices.Contains(dims, wrapDim(dim, rank)), "dimension %d appears twice", dim)
		dims = append(dims, wrapDim(dim, rank))
	}
	return dims[:min(len(dims), rank)]
}

// Update writes a value to an argument that is no result, such as a running statistic.
func (c *Call) Update(name string, value hlo.Value) {
	c.updates = append(c.updates, update{Place{c.position(name), -1}, value.Convert(c.View(name).DType)})
}

// UpdateItem is Update for one tensor of a list argument. Item returns the new value from then on.
func (c *Call) UpdateItem(name string, index int, value hlo.Value) {
	place := Place{c.position(name), index}
	if !c.args.Op.Params[place.Arg].Written {
		decline("only its in-place form has a rule")
	}
	c.loaded[place] = value.Convert(c.args.In(place).View.DType)
	c.updates = append(c.updates, update{place, c.loaded[place]})
}

// Return gives the value of a result that is no tensor. The rule returns the zero Value in its place.
func (c *Call) Return(index int, constant Arg) { c.constants[index] = constant }

// Fail makes the calling thread's next read raise if any element of failed is true. A tensor that the
// op changes in place then keeps its value, and its other results raise whenever they are read.
func (c *Call) Fail(failed hlo.Value, kind fault.Kind, message string) {
	c.Check(graph.Check{Kind: kind, Message: c.args.Op.Name + ": " + message}, failed)
}

package aten

import (
	"runtime"
	"slices"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tensor"
)

// Call is what a rule sees: the arguments of one signature, and the kernel being built for it.
type Call struct {
	kernel.Builder
	args     Signature
	template Template
	// loaded holds the present value of each argument that the rule has read, and operands the kernel's
	// parameter for each that is a tensor.
	loaded, operands map[Place]hlo.Value

	// NarrowDType is the dtype from which the operands were widened, and to which Narrowed rounds back.
	// OpMath and Promote set it. A rule that widens its operands in another way sets it itself.
	NarrowDType hlo.DType
	// pointwise holds the operands whose strides the result follows. Such a result may be cast to out=.
	pointwise []*tensor.View
	// strides and constants are keyed by the index of a result.
	strides   map[int]func(sizes []int) []int
	constants map[int]Arg
	updates   []update
	// traced is the template of the callee, for a rule that has one.
	traced *Template
	// WritesRepeats allows an expanded destination, for an op that writes one value everywhere.
	WritesRepeats bool
}

type update struct {
	place Place
	value hlo.Value
}

// Require refuses the call as one that PyTorch would refuse, unless ok.
func (c *Call) Require(ok bool, format string, args ...any) {
	if !ok {
		Reject(format, args...)
	}
}

// Args returns the call's arguments. Each number that is passed at run time is zero in them.
func (c *Call) Args() Args { return c.args.Args }

// Arg describes the named argument, without making it an operand. One that this overload lacks is None.
func (c *Call) Arg(name string) *Arg { return c.args.Get(name) }

// ArgAt is Arg by position.
func (c *Call) ArgAt(position int) *Arg { return c.args.At(position) }

// Has reports whether this overload has the argument, and it is not None.
func (c *Call) Has(name string) bool { return c.args.Get(name).Kind != None }

// IsTensor reports whether the argument is a tensor on the device, rather than a number.
func (c *Call) IsTensor(name string) bool { return c.args.Get(name).Kind == Tensor }

// View returns a tensor's dtype, sizes and strides, without making its elements an operand.
func (c *Call) View(name string) *tensor.View { return &c.args.At(c.Position(name)).View }

// Position returns the index of a named argument. A call that lacks it is left to the next tier.
func (c *Call) Position(name string) int {
	if !c.Has(name) {
		Decline("its rule needs the argument %s", name)
	}
	return c.args.Op.position(name)
}

// Tensor returns a tensor argument. A number in its place becomes a scalar.
func (c *Call) Tensor(name string) hlo.Value { return c.load(Place{c.Position(name), -1}) }

// Optional is Tensor, but returns the zero Value for None.
func (c *Call) Optional(name string) hlo.Value {
	if !c.Has(name) {
		return hlo.Value{}
	}
	return c.Tensor(name)
}

// Tensors returns a list of tensors, with the zero Value for each None.
func (c *Call) Tensors(name string) []hlo.Value {
	position := c.Position(name)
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
	return c.load(Place{c.Position(name), index})
}

// Converted returns a tensor or a number in the given dtype. Unlike Scalar, it lets a number overflow.
func (c *Call) Converted(name string, dtype hlo.DType) hlo.Value {
	return c.ConvertedAt(c.Position(name), dtype)
}

// ConvertedAt is Converted by position.
func (c *Call) ConvertedAt(position int, dtype hlo.DType) hlo.Value {
	return c.loadAs(Place{position, -1}, dtype)
}

// ConvertedItem is Converted for one item of a list argument.
func (c *Call) ConvertedItem(name string, index int, dtype hlo.DType) hlo.Value {
	return c.loadAs(Place{c.Position(name), index}, dtype)
}

// Views is View for a list of tensors.
func (c *Call) Views(name string) (views []*tensor.View) {
	items := c.args.At(c.Position(name)).Items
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
		x = c.Input(kernel.Operand, arg.View.Type())
		c.operands[place], c.template.Operands = x, append(c.template.Operands, place)
	}
	c.loaded[place] = x
	return x
}

// loadAs converts a tensor on the device, and a number on the host.
func (c *Call) loadAs(place Place, dtype hlo.DType) hlo.Value {
	if c.args.In(place).Kind == Tensor {
		// PyTorch casts a float that an integer cannot hold as the host's processor does. Arm saturates, like XLA.
		if runtime.GOARCH == "amd64" {
			return c.load(place).CastAsX86(dtype)
		}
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
	c.Require(c.NarrowDType == hlo.Invalid || c.NarrowDType == x.DType(), "%s is %v, not %v", name, x.DType(), c.NarrowDType)
	c.NarrowDType = x.DType()
	return Widened(x)
}

// RealOpMath is OpMath for ops that take no complex numbers.
func (c *Call) RealOpMath(name string) hlo.Value {
	x := c.OpMath(name)
	c.Require(x.DType().IsFloat(), "%s cannot be complex", name)
	return x
}

// Widened converts a narrow float to Float32, in which PyTorch computes on it. Other dtypes stay as they are.
func Widened(x hlo.Value) hlo.Value { return x.Convert(OpMathType(x.DType())) }

// Narrowed rounds a result back to the dtype from which the operands were widened.
func (c *Call) Narrowed(x hlo.Value) hlo.Value {
	if x.Exists() && x.DType() == OpMathType(c.NarrowDType) {
		return x.Convert(c.NarrowDType)
	}
	return x
}

// static returns an argument whose value the signature holds.
func (c *Call) static(name string) *Arg {
	position := c.Position(name)
	if c.args.Op.Params[position].varies {
		panic("the rule reads " + name + ", which varies")
	}
	return c.args.At(position)
}

// Int returns an int argument that the rule has not declared Varying.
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
		fallback = DTypeOf(c.Int("dtype"))
		if fallback == hlo.Invalid {
			Decline("XLA lacks the dtype")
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

// WrapDim resolves a negative dimension. As in PyTorch, a scalar counts as having one dimension.
func WrapDim(dim, rank int) int {
	rank = max(rank, 1)
	if dim < -rank || dim >= rank {
		Reject("dimension %d is out of range for rank %d", dim, rank)
	}
	return (dim + rank) % rank
}

// Dim returns a dimension argument for a tensor of the given rank.
func (c *Call) Dim(name string, rank int) int { return WrapDim(c.Int(name), rank) }

// Dims returns an argument that is one dimension or a list of distinct ones. A scalar has none.
func (c *Call) Dims(name string, rank int) (dims []int) {
	given := c.Ints(name)
	if c.args.Get(name).Kind == Int {
		given = []int{c.Int(name)}
	}
	for _, dim := range given {
		c.Require(!slices.Contains(dims, WrapDim(dim, rank)), "dimension %d appears twice", dim)
		dims = append(dims, WrapDim(dim, rank))
	}
	return dims[:min(len(dims), rank)]
}

// Update writes a value to an argument that is no result, such as a running statistic.
func (c *Call) Update(name string, value hlo.Value) {
	c.updates = append(c.updates, update{Place{c.Position(name), -1}, value.Convert(c.View(name).DType)})
}

// UpdateItem is Update for one tensor of a list argument. Item returns the new value from then on.
func (c *Call) UpdateItem(name string, index int, value hlo.Value) {
	place := Place{c.Position(name), index}
	if !c.args.Op.Params[place.Arg].Written {
		Decline("only its in-place form has a rule")
	}
	c.loaded[place] = value.Convert(c.args.In(place).View.DType)
	c.updates = append(c.updates, update{place, c.loaded[place]})
}

// Return gives the value of a result that is no tensor. The rule returns the zero Value in its place.
func (c *Call) Return(index int, constant Arg) { c.constants[index] = constant }

// Fail makes the calling thread's next read raise if any element of failed is true. A tensor that the
// op changes in place then keeps its value, and its other results raise whenever they are read.
func (c *Call) Fail(failed hlo.Value, kind fault.Kind, message string) {
	c.Check(kernel.Check{Kind: kind, Message: c.args.Op.Name + ": " + message}, failed)
}

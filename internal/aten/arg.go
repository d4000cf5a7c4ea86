package aten

import (
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Kind says what an Arg holds.
type Kind uint8

const (
	None Kind = iota
	Bool
	Int
	Float
	Complex
	String
	// Ints is a list of ints or bools, and List is any other list.
	Ints
	List
	Tensor
	// Foreign is a tensor on another device. A CPU tensor with no dimensions is a number instead.
	Foreign
	// Opaque is anything else, such as a tensor of a dtype that XLA lacks. No rule can take it.
	Opaque
)

// Arg is one argument of a call.
type Arg struct {
	Kind Kind
	// Int holds a Bool too. Float holds the real part of a Complex.
	Int         int
	Float, Imag float64
	// Text holds a String, or the device of a Foreign tensor.
	Text  string
	Ints  []int
	Items []Arg
	// View holds a Tensor. For a number that came as a CPU tensor, it holds only the dtype.
	View tensor.View
}

func IntArg(value int) Arg       { return Arg{Kind: Int, Int: value} }
func FloatArg(value float64) Arg { return Arg{Kind: Float, Float: value} }

func BoolArg(value bool) Arg {
	if value {
		return Arg{Kind: Bool, Int: 1}
	}
	return Arg{Kind: Bool}
}

func (a *Arg) IsNumber() bool { return a.Kind >= Bool && a.Kind <= Complex }

// AsFloat returns a number's real part.
func (a *Arg) AsFloat() float64 {
	if a.Kind == Bool || a.Kind == Int {
		return float64(a.Int)
	}
	return a.Float
}

// AsInt truncates a number.
func (a *Arg) AsInt() int {
	if a.Kind == Bool || a.Kind == Int {
		return a.Int
	}
	return int(a.Float)
}

// DType returns the dtype of a tensor, or the widest of a Python number's kind.
func (a *Arg) DType() hlo.DType {
	if a.View.DType != hlo.Invalid || !a.IsNumber() {
		return a.View.DType
	}
	return [...]hlo.DType{Bool: hlo.Bool, Int: hlo.Int64, Float: hlo.Float64, Complex: hlo.Complex128}[a.Kind]
}

// clone returns an Arg that shares no memory with the call that a came from, and holds no storage.
func (a *Arg) clone() Arg {
	clone := *a
	clone.Ints, clone.Items, clone.View = slices.Clone(a.Ints), cloneArgs(a.Items), a.View.Layout()
	return clone
}

func cloneArgs(args []Arg) []Arg {
	clones := make([]Arg, len(args))
	for i := range args {
		clones[i] = args[i].clone()
	}
	return clones
}

// Place is an argument, or with Item >= 0 an item of a list argument.
type Place struct{ Arg, Item int }

// Args is one call of an op, with the settings that affect its result.
type Args struct {
	Op           *Op
	Values       []Arg
	DefaultDType hlo.DType
	// Precision is that of the op's own products. A compiled graph has both kinds, so its convolutions have another.
	Precision, ConvolutionPrecision hlo.Precision
	// Measured holds what the rule's measuring part found.
	Measured []int
}

var absent Arg

// Clone returns arguments that share no memory with a, and hold no storage.
func (a Args) Clone() Args {
	a.Values = cloneArgs(a.Values)
	return a
}

// Get returns the named argument. One that this overload lacks is None.
func (a Args) Get(name string) *Arg { return a.At(a.Op.position(name)) }

// At returns the argument at a position. One that this overload lacks is None.
func (a Args) At(position int) *Arg {
	if position < 0 || position >= len(a.Values) {
		return &absent
	}
	return &a.Values[position]
}

// In returns the argument at a place.
func (a Args) In(p Place) *Arg {
	if p.Item < 0 {
		return &a.Values[p.Arg]
	}
	return &a.Values[p.Arg].Items[p.Item]
}

// Each visits every argument, with lists replaced by their items.
func (a Args) Each(visit func(Place, *Arg)) {
	for i := range a.Values {
		if a.Values[i].Kind != List {
			visit(Place{i, -1}, &a.Values[i])
		}
		for j := range a.Values[i].Items {
			visit(Place{i, j}, &a.Values[i].Items[j])
		}
	}
}

package hlo

import "slices"

// A composite is an instruction with a name, attributes and a body. The body defines what it computes.
// When a program is compiled, its target may put something faster in the composite's place. Otherwise
// the body is inlined, so a composite is right on every backend.

// These name the composites that this package builds. The body of each is a single primitive.
const (
	MatMulName      = "matmul"
	ConvolutionName = "convolution"
)

// PaddedAttribute is present on a composite whose operands have padding that its body ignores. Its last
// operand then holds true sizes, which TrueSize interprets. A matmul or a convolution never has
// it, since their padding is masked before they see it.
const PaddedAttribute = "padded"

// This attribute of a padded composite lists, for each dimension of each operand, its place among the true sizes or Fixed.
const variablesAttribute = "variables"

// Any other composite has its name as its text, and its body as its region.
var compositeOp = &primitive{name: "composite", isComposite: true}

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { compositeOp.pad = padComposite }

// Composite adds a composite. The body is built apart from the enclosing function, so every Value that
// it uses must be among the operands.
func Composite(name string, attributes Attributes, operands []Value, body func(operands []Value) []Value) []Value {
	b := operands[0].b
	f := b.region(TypesOf(operands), body)
	return b.emitMany(instr{prim: compositeOp, text: name, attributes: attributes, regions: []*Func{f}}, f.Results(), operands...)
}

func padComposite(p *padder, in *instr, operands []Value) []Value {
	var variables []int
	for i, id := range in.operands {
		variables = append(variables, p.Variables[p.starts[id]:][:operands[i].Rank()]...)
	}
	attributes := append(slices.Clip(in.attributes), BoolAttribute(PaddedAttribute, true), IntsAttribute(variablesAttribute, variables))
	return Composite(in.text, attributes, append(operands, p.sizes), p.regionBody(in.regions[0], p.attributeExtent(0, 0)))
}

// TrueSize returns the size of a dimension of one of a composite's operands as an Int32 scalar, if that dimension is
// padded. Otherwise it returns the zero Value.
func (in Instr) TrueSize(operands []Value, operand, dim int) Value {
	attributes := in.get().attributes
	if !attributes.Has(PaddedAttribute) {
		return Value{}
	}
	for _, earlier := range operands[:operand] {
		dim += earlier.Rank()
	}
	variable := attributes.Ints(variablesAttribute)[dim]
	if variable == Fixed {
		return Value{}
	}
	return operands[len(operands)-1].At(0, variable)
}

// ZeroPadded returns a composite's operands with zeros in their padding, for a kernel that cannot ignore it.
func (in Instr) ZeroPadded(operands []Value) []Value {
	zeroed := slices.Clone(operands)
	for i, x := range operands[:len(operands)-1] {
		for d := range x.Rank() {
			if size := in.TrueSize(operands, i, d); size.Exists() {
				zeroed[i] = x.Iota(d).Lt(size).Select(zeroed[i], 0)
			}
		}
	}
	return zeroed
}

// Inlined returns the function with the body of each composite in its place.
func (f *Func) Inlined() *Func {
	var inline Rewrite
	inline = func(in Instr, operands []Value) []Value {
		if !in.IsComposite() {
			return nil
		}
		return in.Body(operands, inline)
	}
	return f.Rewritten(inline)
}

// HasComposites reports whether anything is left for Inlined to do.
func (f *Func) HasComposites() bool {
	for in := range f.Walk() {
		if in.IsComposite() {
			return true
		}
	}
	return false
}

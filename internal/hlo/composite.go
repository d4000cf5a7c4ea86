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
// operand then holds true sizes, which only the body can interpret. A matmul or a convolution never has
// it, since their padding is masked before they see it.
const PaddedAttribute = "padded"

// Any other composite has its name as its text, and its body as its region.
var compositeOp = &primitive{name: "composite", isComposite: true}

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { compositeOp.pad = padComposite }

// Composite adds a composite. The body is built apart from the enclosing function, so every Value that
// it uses must be among the operands.
func Composite(name string, attributes Attributes, operands []Value, body func(operands []Value) []Value) []Value {
	b := operands[0].b
	f := b.region(typesIn(operands), body)
	return b.emitMany(instr{prim: compositeOp, text: name, attributes: attributes, regions: []*Func{f}}, f.Results(), operands...)
}

func padComposite(p *padder, in *instr, operands []Value) []Value {
	attributes := append(slices.Clip(in.attributes), BoolAttribute(PaddedAttribute, true))
	return Composite(in.text, attributes, append(operands, p.sizes), p.regionBody(in.regions[0], p.attributeExtent(0, 0)))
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

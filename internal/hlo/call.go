package hlo

import "fmt"

// InPlaceAttribute is present on a custom call whose one result is its first operand, changed in place.
const InPlaceAttribute = "in_place"

// A call has the name of what it calls as its text.
var (
	callOp       = &primitive{name: "func.call"}
	customCallOp = &primitive{name: "stablehlo.custom_call", form: "ffi", pad: padOpaque, render: func(_ *Func, in *instr) string {
		// Version 4 is XLA's foreign function interface, whose handlers take typed attributes.
		text := fmt.Sprintf("call_target_name = %s, api_version = 4 : i32, backend_config = {%v}", quoted(in.text), in.attributes)
		if in.attributes.Has(InPlaceAttribute) {
			text += ", output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0, operand_tuple_indices = []>]"
		}
		return text
	}}
)

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { callOp.pad = padCall }

// Call calls a function, which the module holds once however often it is called.
func (b *Builder) Call(name string, f *Func, args ...Value) []Value {
	f.requireArguments(args)
	return b.emitMany(instr{prim: callOp, text: name, regions: []*Func{f}}, f.Results(), args...)
}

func padCall(p *padder, in *instr, operands []Value) []Value {
	operands = append(operands, p.sizes)
	return p.b.Call(in.text, p.b.region(TypesOf(operands), p.regionBody(in.regions[0], p.attributeExtent(0, 0))), operands...)
}

// CustomCall calls a kernel outside the program, by the name under which the plugin knows its handler.
func (b *Builder) CustomCall(handler string, attributes Attributes, results []Type, operands ...Value) []Value {
	return b.emitMany(instr{prim: customCallOp, text: handler, attributes: attributes}, results, operands...)
}

// Nothing is known of what an outside kernel would do with padding.
func padOpaque(p *padder, in *instr, operands []Value) []Value {
	for _, id := range append(p.f.resultIDs(p.id), in.operands...) {
		p.requireFixed(id, Range(0, len(p.f.instrs[id].typ.Dims))...)
	}
	return padAlike(p, in, operands)
}

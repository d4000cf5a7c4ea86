package hlo

import "slices"

var whileOp = &primitive{name: "stablehlo.while"}

// While applies advance to the state for as long as proceed holds. Both functions are built apart from
// the enclosing one, so every Value that they use must be in the state.
func While(state []Value, proceed func(state []Value) Value, advance func(state []Value) []Value) []Value {
	b, types := state[0].b, typesIn(state)
	condition := b.region(types, func(state []Value) []Value { return []Value{proceed(state)} })
	body := b.region(types, advance)
	require(condition.Results()[0].Equal(Type{DType: Bool}), "a loop's condition is %v", condition.Results()[0])
	require(slices.EqualFunc(body.Results(), types, Type.Equal), "a loop over %v returns %v", types, body.Results())
	return b.emitMany(instr{prim: whileOp, regions: []*Func{condition, body}}, types, state...)
}

// This rule builds its own primitive, so Go cannot initialise them together.
func init() { whileOp.pad = padWhile }

// The true sizes join the state, so that the regions can be padded too.
func padWhile(p *padder, in *instr, operands []Value) []Value {
	count, first := len(operands), p.attributeExtent(0, 0)
	condition := p.regionBody(in.regions[0], first)
	body := p.regionBody(in.regions[1], first+len(in.regions[0].Extents().Values))
	return While(append(operands, p.sizes),
		func(state []Value) Value { return condition(state)[0] },
		func(state []Value) []Value { return append(body(state), state[count]) },
	)[:count]
}

package hlo

import "slices"

var whileOp = &primitive{name: "stablehlo.while"}

// While applies advance to the state for as long as proceed holds. Both functions are built apart from
// the enclosing one, so every Value that they use must be in the state.
func While(state []Value, proceed func(state []Value) Value, advance func(state []Value) []Value) []Value {
	b, types := state[0].b, TypesOf(state)
	condition := b.region(types, func(state []Value) []Value { return []Value{proceed(state)} })
	body := b.region(types, advance)
	require(condition.Results()[0].Equal(Type{DType: Bool}), "a loop's condition is %v", condition.Results()[0])
	require(slices.EqualFunc(body.Results(), types, Type.Equal), "a loop over %v returns %v", types, body.Results())
	return b.emitMany(instr{prim: whileOp, regions: []*Func{condition, body}}, types, state...)
}

// For applies step to the state for each Int32 index from from up to to. Unlike the body of While, step may use
// the values of the functions around it. Whatever it computes is computed within the loop, and cannot leave it
// but as a part of the state.
func For(from, to Value, state []Value, step func(index Value, state []Value) []Value) []Value {
	return loop(slices.Concat([]Value{from, to}, state), func(s []Value) Value { return s[0].Lt(s[1]) }, func(s []Value) []Value {
		return slices.Concat([]Value{s[0].Add(1), s[1]}, step(s[0], s[2:]))
	})[2:]
}

// DoWhile applies step to the state if a scalar condition holds, and again for as long as step says so. Like that of For,
// step may use the values around it.
func DoWhile(condition Value, state []Value, step func(state []Value) (goesOn Value, next []Value)) []Value {
	return loop(slices.Concat([]Value{condition}, state), func(s []Value) Value { return s[0] }, func(s []Value) []Value {
		goesOn, next := step(s[1:])
		return slices.Concat([]Value{goesOn}, next)
	})[1:]
}

func loop(operands []Value, proceed func(state []Value) Value, step func(state []Value) []Value) []Value {
	outer := operands[0].b
	for outer.open != nil {
		outer = outer.open
	}
	body, count := &Builder{Precision: outer.Precision, closure: &closure{outer: outer, params: map[int]int{}}}, len(operands)
	params := make([]Value, count)
	for i, x := range operands {
		params[i] = body.Parameter(x.Type())
	}
	outer.open = body
	results := step(params)
	outer.open = nil
	for i, x := range results {
		results[i] = Value{body, body.idOf(x, "a loop")}
	}
	// What the body has captured goes around the loop unchanged.
	for _, id := range body.f.params[count:] {
		results = append(results, Value{body, id})
	}
	operands = append(operands, body.closure.captured...)
	types, advance := TypesOf(operands), body.Finish(results...)
	require(slices.EqualFunc(advance.Results(), types, Type.Equal), "a loop over %v returns %v", types, advance.Results())
	condition := outer.region(types, func(s []Value) []Value { return []Value{proceed(s)} })
	return outer.emitMany(instr{prim: whileOp, regions: []*Func{condition, advance}}, types, operands...)[:count]
}

// Rarely replaces some values by what compute returns, if a scalar condition holds. Estimates of time leave that work
// out. It is a loop of at most one trip, and a compiler may move out of a loop whatever does not depend on its
// counter. So compute must make its heavy work depend on isRunning, which is always true.
func Rarely(condition Value, values []Value, compute func(isRunning Value) []Value) []Value {
	trips := condition.Convert(Int32)
	return For(trips.Const(0), trips, values, func(index Value, _ []Value) []Value { return compute(index.Eq(0)) })
}

// IsRare reports whether an instruction comes from Rarely.
func (in Instr) IsRare() bool {
	loop := in.get()
	if loop.prim != whileOp || len(loop.operands) < 2 {
		return false
	}
	trips := &in.f.instrs[loop.operands[1]]
	return trips.prim == &convertOp.primitive && len(trips.typ.Dims) == 0 && in.f.instrs[trips.operands[0]].typ.DType == Bool
}

// closure holds what the body of a For takes from the function around it.
type closure struct {
	outer    *Builder
	captured []Value
	// params gives the body's parameter for each captured id.
	params map[int]int
}

// capture returns the id of the parameter that brings a value of an enclosing function into b.
func (b *Builder) capture(x Value, user string) int {
	c := b.closure
	id := c.outer.idOf(x, user)
	if _, known := c.params[id]; !known {
		c.params[id], c.captured = b.Parameter(x.Type()).id, append(c.captured, Value{c.outer, id})
	}
	return c.params[id]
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

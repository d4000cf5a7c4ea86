package hlo

import "slices"

// These name the composites of max pooling, whose attributes describe a Window over the last dimensions.
const (
	// MaxPositionsName takes an array, and gives the Int32 position of each maximum in the pooled dimensions.
	MaxPositionsName = "max_pool_positions"
	// MaxGradientName takes the output's gradient, those positions and the input, and gives the input's gradient.
	MaxGradientName = "max_pool_gradient"
)

// Attributes describes the window for a composite, and Attributes.Window reads it back.
func (w Window) Attributes() Attributes {
	return Attributes{
		IntsAttribute("sizes", w.Sizes), IntsAttribute("strides", w.Strides), IntsAttribute("dilations", w.Dilations),
		IntsAttribute("low", w.Low), IntsAttribute("high", w.High),
	}
}

var selectAndScatterOp = &primitive{name: "stablehlo.select_and_scatter", pad: padOpaque, render: func(_ *Func, in *instr) string {
	return "window_dimensions = " + array(in.ints[0]) + ", window_strides = " + array(in.ints[1]) + ", padding = " + paddingPairs(in.ints[2], in.ints[3])
}}

// ScatterToMaxima adds each update to the place of the maximum in its window of x, which may not be dilated. As in
// PyTorch, that is the last NaN, or else the first of the greatest.
func (x Value) ScatterToMaxima(updates Value, w Window) Value {
	lead, scalar := x.Rank()-len(w.Sizes), Type{DType: x.DType()}
	keepsEarlier := x.b.region([]Type{scalar, scalar}, func(pair []Value) []Value {
		return []Value{pair[1].Gt(pair[0]).Or(pair[1].IsNaN()).Not()}
	})
	lists := [][]int{
		slices.Concat(Repeat(1, lead), w.Sizes), slices.Concat(Repeat(1, lead), w.Strides),
		slices.Concat(Repeat(0, lead), w.Low), slices.Concat(Repeat(0, lead), w.High),
	}
	regions := append([]*Func{keepsEarlier}, x.b.combiner([]Value{x}, Binary(Value.Add))...)
	return x.b.emit(instr{prim: selectAndScatterOp, typ: x.Type(), ints: lists, regions: regions}, x, updates, x.Const(0))
}

func (all Attributes) Window() Window {
	return Window{all.Ints("sizes"), all.Ints("strides"), all.Ints("dilations"), all.Ints("low"), all.Ints("high")}
}

package hlo

// These name the composites of max pooling, whose attributes describe a Window over the last dimensions.
const (
	// MaxPositionsName takes an array, and gives the Int32 position of each maximum in the pooled dimensions.
	MaxPositionsName = "max_pool_positions"
	// MaxGradientName takes the output's gradient and those positions, and gives the input's gradient.
	MaxGradientName = "max_pool_gradient"
)

// Attributes describes the window for a composite, and Attributes.Window reads it back.
func (w Window) Attributes() Attributes {
	return Attributes{
		IntsAttribute("sizes", w.Sizes), IntsAttribute("strides", w.Strides), IntsAttribute("dilations", w.Dilations),
		IntsAttribute("low", w.Low), IntsAttribute("high", w.High),
	}
}

func (all Attributes) Window() Window {
	return Window{all.Ints("sizes"), all.Ints("strides"), all.Ints("dilations"), all.Ints("low"), all.Ints("high")}
}

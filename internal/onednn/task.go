package onednn

// #include <onednn.h>
import "C"

import "torchtpu-go/internal/hlo"

const handlerName = "torchtpu_onednn"

// Operation says what each tile of a Task computes from its two operands. A convolution's input and
// output are [batch, channels, spatial...], and its weight is [groups, out, in, spatial...].
type Operation int

const (
	// MatMul takes matrices. One of the two strides of each must be one.
	MatMul Operation = C.ONEDNN_MATMUL
	// Convolution takes the input and the weight.
	Convolution Operation = C.ONEDNN_CONVOLUTION
	// InputGradient takes the output's gradient and the weight.
	InputGradient Operation = C.ONEDNN_INPUT_GRADIENT
	// WeightGradient takes the input and the output's gradient.
	WeightGradient Operation = C.ONEDNN_WEIGHT_GRADIENT
)

// Layout says how the library is to see a tile. For any but the first, it may make a copy.
type Layout int

const (
	InPlace Layout = C.ONEDNN_IN_PLACE
	// Preferred leaves the choice to the library.
	Preferred    Layout = C.ONEDNN_PREFERRED
	ChannelsLast Layout = C.ONEDNN_CHANNELS_LAST
	// SpacedColumns is column-major, with a gap of one cache line between columns.
	SpacedColumns Layout = C.ONEDNN_SPACED_COLUMNS
)

// Task is one operation that is repeated over a grid of tiles.
type Task struct {
	Operation           Operation
	Left, Right, Result Tiling
	// Grid holds the number of tiles along each of its dimensions. It has at least one.
	Grid []int
	// Threads is the most that may work on the tiles at once.
	Threads int
	// Window belongs to a convolution. Its Sizes are not used.
	Window hlo.Window
}

// Tiling says where the tiles of an operand or a result lie in its buffer, in elements.
type Tiling struct {
	Sizes, Strides []int
	// LastSizes stands for Sizes at the end of the grid's last dimension, where less may be left.
	LastSizes []int
	// Steps holds the distance between tiles, along each dimension of the grid.
	Steps  []int
	Layout Layout
}

// Call builds the custom call. The operands are both Float32 or both BFloat16. The result is Float32, and
// has the given dimensions. The tiles must cover it.
func (t Task) Call(dims []int, operands ...hlo.Value) hlo.Value {
	// The library counts the gaps between a kernel's taps.
	gaps := make([]int, len(t.Window.Dilations))
	for d, dilation := range t.Window.Dilations {
		gaps[d] = dilation - 1
	}
	var attributes hlo.Attributes
	add := func(name string, values ...int) { attributes = append(attributes, hlo.IntsAttribute(name, values)) }
	add("operation", int(t.Operation))
	add("grid", t.Grid...)
	add("threads", t.Threads)
	for i, tiling := range []Tiling{t.Left, t.Right, t.Result} {
		name := [...]string{"left", "right", "result"}[i]
		add(name+"_sizes", tiling.Sizes...)
		add(name+"_last_sizes", tiling.LastSizes...)
		add(name+"_strides", tiling.Strides...)
		add(name+"_steps", tiling.Steps...)
		add(name+"_layout", int(tiling.Layout))
	}
	if t.Operation != MatMul {
		add("strides", t.Window.Strides...)
		add("gaps", gaps...)
		add("low", t.Window.Low...)
		add("high", t.Window.High...)
	}
	return operands[0].Builder().CustomCall(handlerName, attributes, []hlo.Type{{DType: hlo.Float32, Dims: dims}}, operands...)[0]
}

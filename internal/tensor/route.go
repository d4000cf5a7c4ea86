package tensor

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// layout is all that the routes to a view depend on.
type layout struct {
	view View
	// content is the type of the storage's value, or the zero Type, and bytes is the storage's size.
	content hlo.Type
	bytes   int
}

// route is one way from a storage to a view: a box, or failing that a gather. It serves every offset
// that it fits, since the offset is a run-time number.
type route struct {
	layout
	// box is nil for a gather.
	box *box
	// The kernels are built on first use. The writer takes the storage's value only if it keepsRest.
	reader, writer *kernel.Kernel
	keepsRest      bool
}

// newRoutes returns the ways to a view, best first. The last fits any offset.
func newRoutes(l layout) []*route {
	l.view = l.view.Layout()
	gather, v := route{layout: l}, &l.view
	var routes []*route
	runs := runsOf(v)
	candidates := [][]run{runs}
	if gather.content.DType == v.DType {
		candidates = [][]run{alignRuns(runs, gather.content.Dims), runs}
	}
	for _, runs := range candidates {
		if b, ok := newBox(runs, gather.elements()); ok && slices.Max(b.frame) <= math.MaxInt32 {
			sliced := gather
			sliced.box = &b
			routes = append(routes, &sliced)
		}
	}
	return append(routes, &gather)
}

// elements returns the storage's length in the view's dtype, rounded up.
func (r *route) elements() int { return (r.bytes + r.view.DType.Size() - 1) / r.view.DType.Size() }

// appendNumbers appends the kernels' numbers for a view at offset, if the route fits it.
func (r *route) appendNumbers(numbers []uint64, offset int) ([]uint64, bool) {
	if r.box == nil {
		numbers = append(numbers, uint64(offset))
		for _, d := range spread(&r.view) {
			numbers = append(numbers, uint64(r.view.Strides[d]))
		}
		return numbers, true
	}
	return r.box.appendStarts(numbers, offset)
}

func (r *route) frame() []int {
	if r.box == nil {
		return []int{r.elements()}
	}
	return r.box.frame
}

// carrier is the dtype in which elements move. Bool would spoil the other bytes of a storage.
func (r *route) carrier() hlo.DType {
	if r.view.DType == hlo.Bool && r.content.DType != hlo.Bool && r.content.DType != hlo.Invalid {
		return hlo.Uint8
	}
	return r.view.DType
}

// framed builds the storage's value in the shape of the frame. An unwritten storage reads as zeros.
func (r *route) framed(b *kernel.Builder) hlo.Value {
	if r.content.DType == hlo.Invalid {
		return b.Zeros(r.carrier(), r.frame()...)
	}
	return reinterpret(b.Input(kernel.Operand, r.content), hlo.Type{DType: r.carrier(), Dims: r.frame()})
}

func (r *route) starts(b *kernel.Builder) []hlo.Value {
	return r.box.starts(&b.Builder, func() hlo.Value { return b.Input(kernel.Number, hlo.Type{DType: hlo.Int32}) })
}

// positions builds the place in the storage of each element, over the view's spread dimensions.
func (r *route) positions(b *kernel.Builder) hlo.Value {
	dtype := hlo.Int32
	if r.elements() > math.MaxInt32 {
		dtype = hlo.Int64
	}
	moving := spread(&r.view)
	dims := hlo.Pick(r.view.Sizes, moving)
	positions := b.Input(kernel.Number, hlo.Type{DType: dtype}).BroadcastTo(dims)
	// A stride follows the sizes of the storage, so as a constant it would keep them from being padded.
	for i := range moving {
		positions = positions.Add(b.Iota(dtype, dims, i).Mul(b.Input(kernel.Number, hlo.Type{DType: dtype})))
	}
	return positions
}

// withLazyBits applies conjugation and negation. Each is its own inverse, so writes use it too.
func (r *route) withLazyBits(x hlo.Value) hlo.Value {
	if r.view.Conj {
		x = x.Conj()
	}
	if r.view.Neg {
		x = x.Neg()
	}
	return x
}

// distinct returns the view's sizes, with one for each dimension that only repeats.
func (r *route) distinct() []int {
	dims := hlo.Repeat(1, len(r.view.Sizes))
	for _, d := range spread(&r.view) {
		dims[d] = r.view.Sizes[d]
	}
	return dims
}

// memoryOrder is the view's Order, but leaves dimensions that do not move where they are.
func (r *route) memoryOrder() []int {
	moving := spread(&r.view)
	order := hlo.Range(0, len(r.view.Sizes))
	for i, d := range slices.Sorted(slices.Values(moving)) {
		order[d] = moving[i]
	}
	return order
}

func (r *route) buildReader() {
	var b kernel.Builder
	x := r.framed(&b)
	if r.box == nil {
		x = x.Gather([]int{0}, r.positions(&b))
	} else {
		x = x.DynamicSlice(r.starts(&b), r.box.counts)
	}
	order := r.memoryOrder()
	x = x.Reshape(hlo.Pick(r.distinct(), order)...).Transpose(hlo.Inverse(order)...).Convert(r.view.DType)
	r.reader = b.Kernel(r.withLazyBits(x).BroadcastTo(r.view.Sizes))
}

func (r *route) buildWriter() {
	var b kernel.Builder
	rank := len(r.view.Sizes)
	x := b.Input(kernel.Operand, r.view.Type()).Slice(hlo.Repeat(0, rank), r.distinct(), hlo.Repeat(1, rank))
	x = r.withLazyBits(x).Convert(r.carrier()).Transpose(r.memoryOrder()...)
	switch {
	case r.box == nil:
		framed, positions := r.framed(&b), r.positions(&b)
		x, r.keepsRest = framed.Scatter([]int{0}, []hlo.Value{positions}, x.Reshape(positions.Dims()...), hlo.Replace), true
	case !slices.Equal(r.box.counts, r.box.frame):
		x, r.keepsRest = r.framed(&b).Update(x.Reshape(r.box.counts...), r.starts(&b)), true
	}
	// A storage keeps its type, so that the write can be done in place and later reads look the same.
	if r.content.Bytes() == r.bytes && (r.content.DType == r.view.DType || r.keepsRest && r.content.DType != hlo.Bool) {
		x = reinterpret(x, r.content)
	}
	r.writer = b.Kernel(x)
}

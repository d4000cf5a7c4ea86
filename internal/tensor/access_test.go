package tensor

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/schedule"
	"torchtpu-go/internal/tape"
)

// whole returns a new tensor, and the stand-in that it holds.
func whole(trace *tape.Tape, a *Accessor, dims ...int) (View, []*tape.Value) {
	t := hlo.Type{DType: hlo.Float32, Dims: dims}
	v := View{Storage: NewStorage(trace, t.Bytes()), DType: t.DType, Sizes: dims, Strides: ContiguousStrides(dims)}
	a.Write(&v, &tape.Value{Type: t})
	return v, []*tape.Value{v.Storage.Value()}
}

// elementsOf gathers a view on the host, one element at a time.
func elementsOf(v *View, storage []float32, visit func(i int, element *float32)) {
	for i := range hlo.Product(v.Sizes) {
		at, rest := v.Offset, i
		for d, size := range slices.Backward(v.Sizes) {
			at, rest = at+rest%size*v.Strides[d], rest/size
		}
		visit(i, &storage[at])
	}
}

func TestAnyStridesReadAndWriteTheRightElements(t *testing.T) {
	random, accessor := rand.New(rand.NewPCG(1, 2)), NewAccessor(true)
	for tried := 0; tried < 40; {
		trace := tape.New()
		base, inputs := whole(trace, accessor, 4, 6, 5)
		view := View{Storage: base.Storage, DType: hlo.Float32, Offset: random.IntN(40)}
		for range 1 + random.IntN(3) {
			view.Sizes = append(view.Sizes, 1+random.IntN(4))
			view.Strides = append(view.Strides, []int{0, 1, 1, 2, 5, 5, 7, 10, 30, 30}[random.IntN(10)])
		}
		if view.CheckBounds() != nil {
			continue
		}
		tried++
		read := accessor.Read(&view)
		var b kernel.Builder
		negated := trace.Record(b.Kernel(b.Input(kernel.Operand, read.Type).Neg()), []*tape.Value{read}, nil)
		accessor.Write(&view, &negated[0])
		before := bt.Random(3, base.Sizes...)
		fused := schedule.Fuse("view", trace.Thread, inputs, []*tape.Value{read, accessor.Read(&base)}, false).Kernel
		got := bt.Compile(t, fused.Func)(bt.Bytes(before.Values))

		seen, after := bt.Random(0, view.Sizes...), bt.Array{Dims: before.Dims, Values: slices.Clone(before.Values)}
		elementsOf(&view, before.Values, func(i int, element *float32) { seen.Values[i] = *element })
		elementsOf(&view, after.Values, func(i int, element *float32) { *element = -seen.Values[i] })
		bt.RequireClose(t, got[0], seen)
		bt.RequireClose(t, got[1], after)

		onHost := make([]byte, view.Type().Bytes())
		view.CopyFrom(bt.Bytes(before.Values), onHost)
		bt.RequireClose(t, bt.Array{Dims: view.Sizes, Values: bt.Floats(onHost)}, seen)
	}
}

func TestEverydayViewsNeedNoGather(t *testing.T) {
	for name, view := range map[string]View{
		"row":              {Sizes: []int{6, 12}, Strides: []int{12, 1}, Offset: 72},
		"column":           {Sizes: []int{4, 6}, Strides: []int{72, 12}, Offset: 5},
		"transpose":        {Sizes: []int{12, 4, 6}, Strides: []int{1, 72, 12}},
		"heads of a chunk": {Sizes: []int{4, 2, 6, 2}, Strides: []int{72, 2, 12, 1}, Offset: 4},
		"every other":      {Sizes: []int{4, 6, 6}, Strides: []int{72, 12, 2}, Offset: 1},
		"flat piece":       {Sizes: []int{5, 7}, Strides: []int{7, 1}, Offset: 31},
		"expanded":         {Sizes: []int{3, 12}, Strides: []int{0, 1}, Offset: 12},
	} {
		trace := tape.New()
		accessor := NewAccessor(true)
		base, inputs := whole(trace, accessor, 4, 6, 12)
		view.Storage, view.DType = base.Storage, hlo.Float32
		fused := schedule.Fuse("view", trace.Thread, inputs, []*tape.Value{accessor.Read(&view)}, false).Kernel
		text, err := fused.Func.Module(nil)
		if err != nil || strings.Contains(text, "gather") {
			t.Errorf("%s gave %v and\n%s", name, err, text)
		}
	}
}

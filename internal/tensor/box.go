package tensor

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// run is a stretch of a view: count elements, stride apart.
type run struct{ count, stride int }

// box reads a view as a slice of its storage, once that is given the shape frame.
type box struct {
	frame, counts []int
}

// spread returns the dimensions along which a view moves through memory, outermost first.
func spread(v *View) []int {
	return slices.DeleteFunc(v.Order(), func(d int) bool { return v.Sizes[d] == 1 || v.Strides[d] == 0 })
}

// runsOf describes a view with as few runs as possible, outermost first. The last has stride one.
func runsOf(v *View) []run {
	runs := []run{{1, 1}}
	for _, d := range slices.Backward(spread(v)) {
		if inner := &runs[0]; v.Strides[d] == inner.count*inner.stride {
			inner.count *= v.Sizes[d]
		} else {
			runs = slices.Insert(runs, 0, run{v.Sizes[d], v.Strides[d]})
		}
	}
	return runs
}

// alignRuns splits runs at the dimensions of the storage's value, wherever they allow it. The frame
// then keeps those dimensions, and a TPU has no array to lay out anew.
func alignRuns(runs []run, contentDims []int) []run {
	runs = slices.Clone(runs)
	for _, stride := range ContiguousStrides(contentDims) {
		i := slices.IndexFunc(runs, func(r run) bool { return r.stride <= stride })
		inner := runs[i]
		factor := stride / inner.stride
		switch {
		case factor == 1 || stride%inner.stride != 0 || i > 0 && runs[i-1].stride%stride != 0:
		case factor >= inner.count:
			runs = slices.Insert(runs, i, run{1, stride})
		case inner.count%factor == 0:
			runs = slices.Replace(runs, i, i+1, run{inner.count / factor, stride}, run{factor, inner.stride})
		}
	}
	return runs
}

// newBox frames a storage of the given number of elements. It fails if the runs do not nest.
func newBox(runs []run, elements int) (b box, ok bool) {
	outer := elements
	for _, r := range runs {
		if outer%r.stride != 0 || r.count*r.stride > outer {
			return box{}, false
		}
		b.frame, b.counts, outer = append(b.frame, outer/r.stride), append(b.counts, r.count), r.stride
	}
	return b, true
}

// appendStarts appends where a view at offset starts, along each dimension that the box does not
// fill. It fails if the view would run past the end of a dimension.
func (b box) appendStarts(starts []uint64, offset int) ([]uint64, bool) {
	for d, size := range slices.Backward(b.frame) {
		// Most views begin where their storage does, and a division is slow.
		start := 0
		if offset != 0 {
			start, offset = offset%size, offset/size
		}
		if start+b.counts[d] > size {
			return starts, false
		}
		if b.counts[d] < size {
			starts = append(starts, uint64(start))
		}
	}
	return starts, true
}

// starts builds the start indices, taking from next those that appendStarts supplies.
func (b box) starts(builder *hlo.Builder, next func() hlo.Value) []hlo.Value {
	starts := make([]hlo.Value, len(b.frame))
	for d, size := range slices.Backward(b.frame) {
		starts[d] = builder.Int(hlo.Int32, 0)
		if b.counts[d] < size {
			starts[d] = next()
		}
	}
	return starts
}

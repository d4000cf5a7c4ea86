package hlo

import (
	"encoding/binary"
	"math"
	"slices"
)

// Bounds say in which two intervals the elements of an array of integers or booleans lie. One holds the negative
// elements and one the others, so that labels of -100 beside true ones blur nothing. If there is only one sort,
// both intervals are the same.
type Bounds [2]interval

// IsZero reports whether every element is zero, or false.
func (b Bounds) IsZero() bool { return b == Bounds{} }

// Holds reports whether an element may have a value.
func (b Bounds) Holds(value int64) bool {
	return b[0].least <= value && value <= b[0].most || b[1].least <= value && value <= b[1].most
}

// sorter collects intervals into Bounds.
type sorter struct{ negative, rest interval }

func newSorter() sorter {
	none := interval{math.MaxInt64, math.MinInt64}
	return sorter{none, none}
}

func (s *sorter) add(a interval) {
	if a.least < 0 {
		s.negative = s.negative.hull(interval{a.least, min(a.most, -1)})
	}
	if a.most >= 0 {
		s.rest = s.rest.hull(interval{max(a.least, 0), a.most})
	}
}

// bounds gives zero for an array with no elements, of which anything is true.
func (s *sorter) bounds() Bounds {
	switch hasNegative, hasRest := s.negative.least < 0, s.rest.most >= 0; {
	case hasNegative && hasRest:
		return Bounds{s.negative, s.rest}
	case hasNegative:
		return Bounds{s.negative, s.negative}
	case hasRest:
		return Bounds{s.rest, s.rest}
	}
	return Bounds{}
}

func boundsWithin(intervals ...interval) Bounds {
	s := newSorter()
	for _, a := range intervals {
		s.add(a)
	}
	return s.bounds()
}

// NoBounds returns the bounds of an array of which nothing is known.
func NoBounds(dtype DType) Bounds { return boundsWithin(everyValueOf(dtype)) }

// BoundsOfBits returns the bounds of the integer whose representation is the low bytes of bits.
func BoundsOfBits(dtype DType, bits uint64) Bounds {
	return boundsWithin(integerIn(dtype, bits))
}

func integerIn(dtype DType, bits uint64) interval {
	spare := 64 - 8*dtype.Size()
	if dtype.IsSigned() {
		return exactly(int64(bits) << spare >> spare)
	}
	return exactly(int64(bits << spare >> spare)).wrappedTo(dtype)
}

// BoundsOf returns the bounds of some integers, given as little-endian bytes.
func BoundsOf(dtype DType, data []byte) Bounds {
	s, size := newSorter(), dtype.Size()
	for ; len(data) >= 8; data = data[size:] {
		s.add(integerIn(dtype, binary.LittleEndian.Uint64(data)))
	}
	for ; len(data) > 0; data = data[size:] {
		var word [8]byte
		copy(word[:], data)
		s.add(integerIn(dtype, binary.LittleEndian.Uint64(word[:])))
	}
	return s.bounds()
}

// Bounder finds the bounds of some results of a function from those of its parameters, with no data.
type Bounder struct {
	// steps holds the instructions that those results depend on, as far back as there are rules.
	steps []boundingStep
	// results holds the step of each result, or -1 if nothing is to be known of it.
	results []int
}

// boundingStep is one instruction. Its operands are earlier steps.
type boundingStep struct {
	kind     boundingKind
	dtype    DType
	operands []int
	// fixed holds the bounds of a fixedStep, and param is the place of a parameterStep.
	fixed Bounds
	param int
	// terms says how many elements a sumStep adds up.
	terms interval
	// in is the instruction of an elementwiseStep.
	in *instr
}

type boundingKind uint8

const (
	fixedStep boundingKind = iota
	parameterStep
	// Each element of a movingStep is an element of one of its operands.
	movingStep
	sumStep
	elementwiseStep
	selectStep
)

// Bounder returns one for the results that are wanted, or nil if nothing can be known of any of them.
func (f *Func) Bounder(isWanted func(result int, t Type) bool) *Bounder {
	b, places := &Bounder{results: Repeat(-1, len(f.results))}, map[int]int{}
	var place func(id int) int
	place = func(id int) int {
		if _, isPlaced := places[id]; !isPlaced {
			step := f.boundingStep(id)
			step.operands = slices.Clone(step.operands)
			for i, operand := range step.operands {
				step.operands[i] = place(operand)
			}
			places[id], b.steps = len(b.steps), append(b.steps, step)
		}
		return places[id]
	}
	for i, id := range f.results {
		if t := f.instrs[id].typ; bitwise(t.DType) && isWanted(i, t) {
			if step := f.boundingStep(id); step.kind != fixedStep || step.fixed != NoBounds(t.DType) {
				b.results[i] = place(id)
			}
		}
	}
	if len(b.steps) == 0 {
		return nil
	}
	return b
}

// boundingStep returns the step for an instruction that gives integers or booleans, with ids as its operands.
func (f *Func) boundingStep(id int) boundingStep {
	in := &f.instrs[id]
	dtype := in.typ.DType
	fixed := func(bounds Bounds) boundingStep { return boundingStep{dtype: dtype, fixed: bounds} }
	from := func(kind boundingKind, operands ...int) boundingStep {
		return boundingStep{kind: kind, dtype: dtype, operands: operands}
	}
	switch in.prim {
	case parameterOp:
		return boundingStep{kind: parameterStep, dtype: dtype, param: slices.Index(f.params, id)}
	case constantOp:
		return fixed(BoundsOf(dtype, []byte(in.text)))
	case iotaOp:
		return fixed(boundsWithin(interval{0, int64(in.typ.Dims[in.ints[0][0]] - 1)}.wrappedTo(dtype)))
	case sizeOp:
		return fixed(boundsWithin(exactly(int64(f.instrs[in.operands[0]].typ.Dims[in.ints[0][0]]))))
	case broadcastOp, transposeOp, reshapeOp, reverseOp, sliceOp, dynamicSliceOp, gatherOp:
		return from(movingStep, in.operands[0])
	case updateOp, padOp:
		return from(movingStep, in.operands[:2]...)
	case concatOp:
		return from(movingStep, in.operands...)
	case selectOp:
		return from(selectStep, in.operands...)
	case scatterOp:
		if (Instr{f, id}).Overwrites() {
			return from(movingStep, in.operands[0], in.operands[2])
		}
	case reduceOp, scanOp:
		source, combiner := f.instrs[in.operands[0]].typ, in.regions[0]
		if len(in.operands) != 2 || len(combiner.instrs) != 3 {
			break
		}
		switch combine := combiner.instrs[2].prim; {
		case source.Elements() == 0:
			return from(movingStep, in.operands[1])
		case combine == &maxOp.primitive, combine == &minOp.primitive, dtype == Bool && (combine == &orOp.primitive || combine == &andOp.primitive):
			return from(movingStep, in.operands[0])
		case combiner.adds() && f.instrs[in.operands[1]].isZero():
			step := from(sumStep, in.operands[0])
			step.terms = exactly(int64(Product(Pick(source.Dims, in.ints[0]))))
			if in.prim == scanOp {
				step.terms.least = 1
			}
			return step
		}
	}
	if len(in.operands) > 0 {
		if operand := f.instrs[in.operands[0]].typ.DType; bitwise(operand) && intervalRule(in, operand) != nil {
			step := from(elementwiseStep, in.operands...)
			step.in = in
			return step
		}
	}
	return fixed(NoBounds(dtype))
}

// cases is what is known of an array while a function is bounded. Its elements are parted by the sign of the
// matching elements of one array, the source, and each part has an interval. So in `x != -100 && x < 0` the two
// comparisons are known to speak of the same elements.
type cases struct {
	intervals [2]interval
	// source is the step of that array. It does not matter if the two intervals are the same.
	source int
}

func (c cases) isParted() bool { return c.intervals[0] != c.intervals[1] }

// in returns the interval of one part of the elements, as parted by a source.
func (c cases) in(source, part int) interval {
	if c.source == source {
		return c.intervals[part]
	}
	return c.intervals[0].hull(c.intervals[1])
}

// Bound calls found for each result of which something may be known. param gives the bounds of a parameter.
func (b *Bounder) Bound(param func(int) Bounds, found func(result int, bounds Bounds)) {
	var room [48]cases
	known := room[:0]
	for i := range b.steps {
		known = append(known, b.step(i, known, param))
	}
	for result, step := range b.results {
		if step >= 0 {
			found(result, boundsWithin(known[step].intervals[:]...))
		}
	}
}

func (b *Bounder) step(i int, known []cases, param func(int) Bounds) cases {
	step, sorted := &b.steps[i], newSorter()
	switch step.kind {
	case fixedStep:
		return cases{step.fixed, i}
	case parameterStep:
		return cases{param(step.param), i}
	case sumStep:
		sorted.add(known[step.operands[0]].in(-1, 0).times(step.terms).wrappedTo(step.dtype))
	case movingStep:
		for _, operand := range step.operands {
			sorted.add(known[operand].intervals[0])
			sorted.add(known[operand].intervals[1])
		}
	default:
		result, isDecided := cases{source: i}, true
		if parted := slices.IndexFunc(step.operands, func(operand int) bool { return known[operand].isParted() }); parted >= 0 {
			result.source = known[step.operands[parted]].source
		}
		for part := range result.intervals {
			operand := func(k int) interval {
				return known[step.operands[min(k, len(step.operands)-1)]].in(result.source, part)
			}
			switch {
			case step.kind == elementwiseStep:
				result.intervals[part] = step.applied(b.steps[step.operands[0]].dtype, operand(0), operand(1))
			case operand(0) == exactly(1):
				result.intervals[part] = operand(1)
			case operand(0) == exactly(0):
				result.intervals[part] = operand(2)
			default:
				// Either may be chosen, so the elements are parted anew, by their own sign.
				result.intervals[part], isDecided = operand(1), false
				sorted.add(operand(2))
			}
			sorted.add(result.intervals[part])
		}
		if isDecided {
			return result
		}
	}
	return cases{sorted.bounds(), i}
}

// applied returns the interval of an elementwise instruction's result.
func (step *boundingStep) applied(operand DType, a, b interval) interval {
	if operand == Uint64 && (a.least < 0 || b.least < 0) {
		// These are values that no int64 holds. Even they leave a small remainder.
		if step.in.prim != &remOp.primitive || b.least <= 0 {
			return everyValueOf(step.dtype)
		}
		return interval{0, b.most - 1}
	}
	return intervalRule(step.in, operand)(a, b).wrappedTo(step.dtype)
}

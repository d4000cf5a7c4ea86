package hlo

import (
	"errors"
	"fmt"
	"slices"
)

// Padded is one function that stands for many of the same structure and different sizes.
type Padded struct {
	// Func has the parameters and results of the originals, with the true elements in the leading
	// corner and anything at all in the rest. One more parameter takes the result of Sizes.
	Func *Func

	example *Func
	// slots lists the numbers that Func reads at run time, and slotOf finds one in that list.
	slots  []slot
	slotOf map[slot]int
	// limits holds the padded size of each dimension that varies.
	limits map[slot]int
	// waived holds the attribute lists that Func does not depend on.
	waived map[[2]int]bool
	// conserved pairs the dimensions between which a reshape was assumed to keep its elements.
	conserved [][2]span
}

// slot names a number in an instruction: an entry of an attribute list, or of its dimensions.
type slot struct{ id, list, index int }

const dimsList = -1

func (s slot) in(f *Func) int {
	if s.list == dimsList {
		return f.instrs[s.id].typ.Dims[s.index]
	}
	return f.instrs[s.id].ints[s.list][s.index]
}

// span is a run of one value's dimensions.
type span struct {
	id   int
	dims []int
}

func (s span) elements(f *Func) int { return Product(Pick(f.instrs[s.id].typ.Dims, s.dims)) }

// ErrStructure means that two functions differ in more than their sizes.
var ErrStructure = errors.New("the functions differ in more than their sizes")

func sameStructure(f, other *Func) bool {
	return slices.Equal(f.params, other.params) && slices.Equal(f.results, other.results) &&
		slices.EqualFunc(f.instrs, other.instrs, func(a, b instr) bool {
			return a.prim == b.prim && a.text == b.text && slices.Equal(a.operands, b.operands) &&
				a.typ.DType == b.typ.DType && len(a.typ.Dims) == len(b.typ.Dims) &&
				slices.EqualFunc(a.ints, b.ints, func(a, b []int) bool { return len(a) == len(b) }) &&
				slices.EqualFunc(a.regions, b.regions, func(a, b *Func) bool { return a.Fingerprint() == b.Fingerprint() })
		})
}

// Pad generalises f. Each dimension in which other differs from it is padded to bucket(size in f).
// It fails if a primitive has no padding rule for a dimension that varies.
func Pad(f, other *Func, bucket func(size int) int) (padded *Padded, err error) {
	if !sameStructure(f, other) {
		return nil, ErrStructure
	}
	defer func() {
		if cause := recover(); cause != nil {
			shape, ok := cause.(*ShapeError)
			if !ok {
				panic(cause)
			}
			padded, err = nil, shape
		}
	}()
	p := &padder{f: f, other: other, b: &Builder{}, values: make([]Value, len(f.instrs)), read: map[slot]bool{}}
	p.Padded = &Padded{example: f, slotOf: map[slot]int{}, limits: map[slot]int{}, waived: map[[2]int]bool{}}
	f.eachSlot(func(s slot) {
		if s.in(f) != s.in(other) {
			p.slotOf[s], p.slots = len(p.slots), append(p.slots, s)
			if s.list == dimsList {
				p.limits[s] = bucket(s.in(f))
			}
		}
	})
	for _, id := range f.params {
		p.values[id] = p.b.Parameter(Type{f.instrs[id].typ.DType, p.paddedDims(id)})
	}
	p.sizes = p.b.Parameter(Type{Int32, []int{len(p.slots)}})
	for p.id = range f.instrs {
		p.rebuild()
	}
	p.Func = p.b.Finish(Pick(p.values, f.results)...)
	return p.Padded, nil
}

func (f *Func) eachSlot(visit func(slot)) {
	for id, in := range f.instrs {
		for d := range in.typ.Dims {
			visit(slot{id, dimsList, d})
		}
		for list, items := range in.ints {
			for i := range items {
				visit(slot{id, list, i})
			}
		}
	}
}

// Sizes returns the last argument with which Func computes f, or an error if it cannot.
func (p *Padded) Sizes(f *Func) (sizes []int32, err error) {
	if !sameStructure(p.example, f) {
		return nil, ErrStructure
	}
	sizes = make([]int32, len(p.slots))
	f.eachSlot(func(s slot) {
		number := s.in(f)
		i, varies := p.slotOf[s]
		switch {
		case varies && s.list == dimsList && number > p.limits[s]:
			err = fmt.Errorf("the size %d exceeds its bucket of %d", number, p.limits[s])
		case varies:
			sizes[i] = int32(number)
		case number != s.in(p.example) && !p.waived[[2]int{s.id, s.list}]:
			err = fmt.Errorf("%s was fixed at %d, and is now %d", f.instrs[s.id].prim.name, s.in(p.example), number)
		}
	})
	for _, pair := range p.conserved {
		if pair[0].elements(f) != pair[1].elements(f) {
			err = errors.New("a reshape now groups its dimensions differently")
		}
	}
	return sizes, err
}

// padder holds the state of Pad. Ids are those of the exact function.
type padder struct {
	*Padded
	f, other *Func
	b        *Builder
	values   []Value
	sizes    Value
	// read holds the attributes that rules have taken as run-time values.
	read map[slot]bool
	// id is the instruction being rebuilt.
	id int
}

func (p *padder) rebuild() {
	in := &p.f.instrs[p.id]
	if in.prim == parameterOp || in.prim == resultOp {
		return
	}
	ids, rule := p.f.resultIDs(p.id), padAlike
	var varying []slot
	for list, items := range in.ints {
		for i := range items {
			if _, varies := p.slotOf[slot{p.id, list, i}]; varies {
				varying = append(varying, slot{p.id, list, i})
			}
		}
	}
	if len(varying) > 0 || slices.ContainsFunc(slices.Concat(in.operands, ids), p.isPadded) {
		rule = in.prim.pad
		require(rule != nil, "%s has no padding rule", in.prim.name)
	}
	for i, x := range rule(p, in, Pick(p.values, in.operands)) {
		p.values[ids[i]] = x.Resize(p.paddedDims(ids[i]))
	}
	for _, s := range varying {
		require(p.read[s] || p.waived[[2]int{s.id, s.list}], "%s has no padding rule for attributes that vary", in.prim.name)
	}
}

// padAlike is the rule of primitives whose true results depend on no element of the padding.
func padAlike(p *padder, in *instr, operands []Value) []Value {
	var types []Type
	for _, id := range p.f.resultIDs(p.id) {
		types = append(types, Type{p.f.instrs[id].typ.DType, p.paddedDims(id)})
	}
	return p.b.emitMany(*in, types, operands...)
}

func (p *padder) varies(id, dim int) bool {
	_, varies := p.limits[slot{id, dimsList, dim}]
	return varies
}

func (p *padder) variesAny(id int, dims []int) bool {
	return slices.ContainsFunc(dims, func(d int) bool { return p.varies(id, d) })
}

// variesInside reports whether any of dims but the first varies.
func (p *padder) variesInside(id int, dims []int) bool {
	return len(dims) > 1 && p.variesAny(id, dims[1:])
}

func (p *padder) isPadded(id int) bool {
	return p.variesAny(id, Range(0, len(p.f.instrs[id].typ.Dims)))
}

func (p *padder) paddedDims(id int) []int {
	dims := slices.Clone(p.f.instrs[id].typ.Dims)
	for d := range dims {
		if p.varies(id, d) {
			dims[d] = p.limits[slot{id, dimsList, d}]
		}
	}
	return dims
}

func (p *padder) number(s slot) Value {
	if i, varies := p.slotOf[s]; varies {
		return p.sizes.At(0, i)
	}
	return p.b.Int(Int32, s.in(p.f))
}

// size returns a true size as an Int32 scalar.
func (p *padder) size(id, dim int) Value { return p.number(slot{id, dimsList, dim}) }

// attribute returns an entry of an attribute list of the current instruction as an Int32 scalar.
func (p *padder) attribute(list, index int) Value {
	s := slot{p.id, list, index}
	p.read[s] = true
	return p.number(s)
}

// waive declares that the rule does not depend on an attribute list of the current instruction.
func (p *padder) waive(list int) { p.waived[[2]int{p.id, list}] = true }

// masked returns a value with its padding along dims replaced by fill.
func (p *padder) masked(id int, dims []int, fill Operand) Value {
	x := p.values[id]
	for _, d := range dims {
		if p.varies(id, d) {
			x = x.Iota(d).Lt(p.size(id, d)).Select(x, fill)
		}
	}
	return x
}

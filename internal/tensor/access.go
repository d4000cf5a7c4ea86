package tensor

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/tape"
)

const maxLayouts = 1 << 13

// Accessor reads and writes views. It remembers the routes to the layouts that it has seen.
type Accessor struct {
	routes   memo.Table[[]*route]
	recent   memo.Recent[[]*route]
	verifies bool
	// These are reused from call to call.
	wanted  layout
	key     []byte
	numbers []uint64
}

var layouts canon.Encoder[layout]

// NewAccessor returns an Accessor. One that verifies panics if a route is not what it would build anew.
func NewAccessor(verifies bool) *Accessor {
	return &Accessor{routes: memo.New[[]*route](maxLayouts, nil), verifies: verifies}
}

// route returns the best route to v, and leaves its numbers in a.numbers.
func (a *Accessor) route(v *View) *route {
	v.standInIfUnwritten()
	v.Storage.isInUse = v.Storage.isInUse || v.Storage.value == nil && !v.isWhole()
	a.wanted = layout{*v, v.Storage.content(), v.Storage.bytes}
	routes, known := a.wantedRoutes()
	r := a.firstThatFits(routes, v.Offset)
	if known && a.verifies {
		a.verify(r, v.Offset)
	}
	return r
}

// wantedRoutes returns the routes for a.wanted, and whether they were remembered.
func (a *Accessor) wantedRoutes() ([]*route, bool) {
	v := &a.wanted.view
	recent := a.recent.At(memo.Hint(v.DType).WithInts(v.Sizes).WithInts(v.Strides).WithInts(a.wanted.content.Dims))
	if *recent != nil && layouts.Equal(&(**recent)[0].layout, &a.wanted) {
		return **recent, true
	}
	a.key = layouts.Append(a.key[:0], &a.wanted)
	routes, known := a.routes.Get(a.key)
	if !known {
		routes = newRoutes(a.wanted)
		a.routes.Put(a.key, routes)
	}
	*recent = &routes
	return routes, known
}

func (a *Accessor) firstThatFits(routes []*route, offset int) *route {
	return routes[slices.IndexFunc(routes, func(r *route) (fits bool) {
		a.numbers, fits = r.appendNumbers(a.numbers[:0], offset)
		return fits
	})]
}

// verify compares all that a route's kernels are built from.
func (a *Accessor) verify(known *route, offset int) {
	fresh := a.firstThatFits(newRoutes(a.wanted), offset)
	if fmt.Sprint(known.layout, known.box) != fmt.Sprint(fresh.layout, fresh.box) {
		panic(fault.Stale("route to a view of size %v and strides %v", a.wanted.view.Sizes, a.wanted.view.Strides))
	}
}

// Read returns the elements of a view that is in bounds and not empty.
func (a *Accessor) Read(v *View) *tape.Value {
	s := v.Storage
	if s.value != nil && s.value.Type.Equal(v.Type()) && v.isWhole() {
		return s.value
	}
	r := a.route(v)
	if r.reader == nil {
		r.buildReader()
	}
	var operands []*tape.Value
	if s.value != nil {
		operands = []*tape.Value{s.value}
	} else {
		s.isInUse = true
	}
	return &s.Tape.Record(r.reader, operands, a.numbers)[0]
}

// IsReplacedBy reports whether writing the value needs no kernel.
func (v *View) IsReplacedBy(value *tape.Value) bool {
	return v.isWhole() && (v.Storage.value == nil || v.Storage.value.Type.Equal(value.Type))
}

// Write stores a value of the view's type through a view that is in bounds and not empty.
func (a *Accessor) Write(v *View, value *tape.Value) {
	s := v.Storage
	if v.IsReplacedBy(value) {
		s.set(value)
		return
	}
	r := a.route(v)
	if r.writer == nil {
		r.buildWriter()
	}
	operands := []*tape.Value{value}
	if r.keepsRest && s.value != nil {
		operands = append(operands, s.value)
	}
	s.set(&s.Tape.Record(r.writer, operands, a.numbers)[0])
}

package tensor

import (
	"slices"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/graph"
)

const maxLayouts = 1 << 13

// Accessor reads and writes views. It remembers the routes to the layouts that it has seen.
type Accessor struct {
	routes cache.Memo[[]*route]
	// key and numbers are reused from call to call.
	key     []byte
	numbers []uint64
}

func NewAccessor() *Accessor { return &Accessor{routes: cache.NewMemo[[]*route](maxLayouts, nil)} }

// route returns the best route to v, and leaves its numbers in a.numbers.
func (a *Accessor) route(v *View) *route {
	content := v.Storage.content()
	a.key = AppendInts(append(v.AppendLayout(a.key[:0]), byte(content.DType), flag(v.Conj), flag(v.Neg)), content.Dims)
	a.key = AppendInts(a.key, []int{v.Storage.bytes})
	routes, known := a.routes.Get(a.key)
	if !known {
		routes = newRoutes(v)
		a.routes.Put(a.key, routes)
	}
	return routes[slices.IndexFunc(routes, func(r *route) (fits bool) {
		a.numbers, fits = r.appendNumbers(a.numbers[:0], v.Offset)
		return fits
	})]
}

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}

// Read returns the elements of a view that is in bounds and not empty.
func (a *Accessor) Read(v *View) *graph.Value {
	s := v.Storage
	if s.value != nil && s.value.Type.Equal(v.Type()) && v.isWhole() {
		return s.value
	}
	r := a.route(v)
	if r.reader == nil {
		r.buildReader()
	}
	var operands []*graph.Value
	if s.value != nil {
		operands = []*graph.Value{s.value}
	}
	return &s.Recorder.Record(r.reader, operands, a.numbers)[0]
}

// IsReplacedBy reports whether writing the value needs no kernel.
func (v *View) IsReplacedBy(value *graph.Value) bool {
	return v.isWhole() && (v.Storage.value == nil || v.Storage.value.Type.Equal(value.Type))
}

// Write stores a value of the view's type through a view that is in bounds and not empty.
func (a *Accessor) Write(v *View, value *graph.Value) {
	s := v.Storage
	if v.IsReplacedBy(value) {
		s.set(value)
		return
	}
	r := a.route(v)
	if r.writer == nil {
		r.buildWriter()
	}
	operands := []*graph.Value{value}
	if r.keepsRest && s.value != nil {
		operands = append(operands, s.value)
	}
	s.set(&s.Recorder.Record(r.writer, operands, a.numbers)[0])
}

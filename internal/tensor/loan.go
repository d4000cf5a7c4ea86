package tensor

import (
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

// Loan is a storage's time in a capture. Meanwhile it records there, and holds a stand-in for its value,
// so that whatever is written to it can be taken back.
type Loan struct {
	Storage *Storage
	// StandIn is nil for as long as nothing is known of the storage's type.
	StandIn *graph.Value
	owner   *graph.Recorder
	value   *graph.Value
}

// Lend moves a storage to a capture's recorder, and pins it.
func (s *Storage) Lend(to *graph.Recorder) *Loan {
	l := &Loan{Storage: s, owner: s.Recorder, value: s.value}
	s.Pin()
	s.loan, s.value = l, nil
	s.moveTo(to)
	if l.value != nil {
		l.standIn(l.value.Type)
	} else if s.Expected.DType != hlo.Invalid {
		l.standIn(s.Expected)
	}
	return l
}

func (l *Loan) standIn(t hlo.Type) {
	l.StandIn = &graph.Value{Type: t}
	l.Storage.set(l.StandIn)
}

// standInIfBlank serves a lent storage that has never been written, such as a static input from torch.empty.
// It may be filled before a replay, so it must not read as zeros. Its first view is the best guess at its type.
func (v *View) standInIfBlank() {
	s := v.Storage
	if s.value != nil || s.loan == nil || s.loan.StandIn != nil {
		return
	}
	switch {
	case v.isWhole():
		whole := v.Clone()
		s.loan.standIn(whole.Type())
	case v.DType != hlo.Bool && s.bytes%v.DType.Size() == 0:
		s.loan.standIn(hlo.Type{DType: v.DType, Dims: []int{s.bytes / v.DType.Size()}})
	default:
		s.loan.standIn(hlo.Type{DType: hlo.Uint8, Dims: []int{s.bytes}})
	}
}

// End gives the storage back to its device, with the value that it had.
func (l *Loan) End() {
	s := l.Storage
	s.moveTo(l.owner)
	s.loan, s.value = nil, l.value
	// A resize is no work for the device, so it is not taken back.
	s.Resize(s.bytes)
	s.Unpin()
}

// IsLent tells the storages that are older than a capture from those that it made.
func (s *Storage) IsLent() bool { return s.loan != nil }

// Settle moves a storage that a capture made to its device. It has no value until a replay.
func (s *Storage) Settle(on *graph.Recorder) {
	s.value = nil
	s.moveTo(on)
	s.born, s.isInUse = graph.Birth{}, false
}

func (s *Storage) moveTo(recorder *graph.Recorder) {
	s.Recorder.Memory.InStorages -= s.bytes
	s.Recorder = recorder
	s.Recorder.Memory.InStorages += s.bytes
}

// Store replaces the storage's whole value.
func (s *Storage) Store(value *graph.Value) { s.set(value) }

// Conform gives the storage's value a type, and keeps its bytes. One that was never written gets zeros.
func (s *Storage) Conform(t hlo.Type) {
	if s.value != nil && s.value.Type.Equal(t) {
		return
	}
	var b graph.KernelBuilder
	if s.value == nil {
		s.isInUse = true
		s.set(&s.Recorder.Record(b.Kernel(b.Zeros(t.DType, t.Dims...)), nil, nil)[0])
		return
	}
	kernel := b.Kernel(reinterpret(b.Input(graph.Operand, s.value.Type), t))
	s.set(&s.Recorder.Record(kernel, []*graph.Value{s.value}, nil)[0])
}

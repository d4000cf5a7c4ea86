package tensor

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tape"
)

// Shadow is a storage's time in a capture. Meanwhile it records there, and holds a stand-in for its value,
// so that whatever is written to it can be taken back.
type Shadow struct {
	Storage *Storage
	// StandIn is nil for as long as nothing is known of the storage's type.
	StandIn *tape.Value
	owner   *tape.Tape
	value   *tape.Value
}

// Shadow moves a storage to a capture's tape, and pins it.
func (s *Storage) Shadow(to *tape.Tape) *Shadow {
	shadow := &Shadow{Storage: s, owner: s.Tape, value: s.value}
	s.Pin()
	s.shadow, s.value = shadow, nil
	s.moveTo(to)
	if shadow.value != nil {
		shadow.standIn(shadow.value.Type)
	} else if s.Expected.DType != hlo.Invalid {
		shadow.standIn(s.Expected)
	}
	return shadow
}

func (shadow *Shadow) standIn(t hlo.Type) {
	shadow.StandIn = &tape.Value{Type: t}
	shadow.Storage.set(shadow.StandIn)
}

// standInIfUnwritten serves a shadowed storage that has never been written, such as a static input from torch.empty.
// It may be filled before a replay, so it must not read as zeros. Its first view is the best guess at its type.
func (v *View) standInIfUnwritten() {
	s := v.Storage
	if s.value != nil || s.shadow == nil || s.shadow.StandIn != nil {
		return
	}
	switch {
	case v.isWhole():
		whole := v.Clone()
		s.shadow.standIn(whole.Type())
	case v.DType != hlo.Bool && s.bytes%v.DType.Size() == 0:
		s.shadow.standIn(hlo.Type{DType: v.DType, Dims: []int{s.bytes / v.DType.Size()}})
	default:
		s.shadow.standIn(hlo.Type{DType: hlo.Uint8, Dims: []int{s.bytes}})
	}
}

// End gives the storage back to its device, with the value that it had.
func (shadow *Shadow) End() {
	s := shadow.Storage
	s.moveTo(shadow.owner)
	s.shadow, s.value = nil, shadow.value
	// A resize is no work for the device, so it is not taken back.
	s.Resize(s.bytes)
	s.Unpin()
}

// IsShadowed tells the storages that are older than a capture from those that it made.
func (s *Storage) IsShadowed() bool { return s.shadow != nil }

// Settle moves a storage that a capture made to its device. It has no value until a replay.
func (s *Storage) Settle(on *tape.Tape) {
	s.value = nil
	s.moveTo(on)
	s.born, s.isInUse = tape.Stamp{}, false
}

func (s *Storage) moveTo(t *tape.Tape) {
	s.count(-s.bytes)
	s.Tape = t
	s.count(s.bytes)
}

// Store replaces the storage's whole value.
func (s *Storage) Store(value *tape.Value) { s.set(value) }

// Conform gives the storage's value a type, and keeps its bytes. One that was never written gets zeros.
func (s *Storage) Conform(t hlo.Type) {
	if s.value != nil && s.value.Type.Equal(t) {
		return
	}
	var b kernel.Builder
	if s.value == nil {
		s.isInUse = true
		s.set(&s.Tape.Record(b.Kernel(b.Zeros(t.DType, t.Dims...)), nil, nil)[0])
		return
	}
	k := b.Kernel(reinterpret(b.Input(kernel.Operand, s.value.Type), t))
	s.set(&s.Tape.Record(k, []*tape.Value{s.value}, nil)[0])
}

// Package tensor owns storages, the views that PyTorch takes of them, and writes through views.
//
// A storage holds one immutable value, which keeps the shape in which it was written. Reading a
// view records the slices and transposes that it stands for, and a write gives the storage a new
// value. Everything here needs the recording lock.
package tensor

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tape"
)

// Storage is the memory behind any number of views.
type Storage struct {
	// Tape belongs to the device, or the trace, that the storage is on.
	Tape  *tape.Tape
	bytes int
	// value is nil until the first write. After a resize it may be smaller or larger than bytes.
	value *tape.Value
	born  tape.Stamp
	// isInUse says that the storage was read, or written in part, before it had a value.
	isInUse bool
	// isOfPass says that it was made within a forward or a backward pass.
	isOfPass bool
	// Site is that of the call which made it, if it is large.
	Site int

	// LastUse tells when the script's loop has come round.
	LastUse tape.Use
	// Expected is the type in which a graph reads or writes the storage, if any does.
	Expected hlo.Type
	// shadow is set while a capture has the storage.
	shadow *Shadow
	// pins counts the graphs and captures that need the storage, and isFreed says that PyTorch does not.
	pins    int32
	isFreed bool
}

// NewStorage returns a storage that takes no device memory until it is written.
func NewStorage(t *tape.Tape, bytes int) *Storage {
	s := &Storage{Tape: t, bytes: bytes}
	if t != nil {
		s.born, s.isOfPass = t.Birth(), t.IsInPass()
		s.count(bytes)
	}
	return s
}

// count adds bytes to those that PyTorch has allocated on the storage's device.
func (s *Storage) count(bytes int) {
	if s.Tape.Memory.InStorages += bytes; s.isOfPass {
		s.Tape.Memory.InPasses += bytes
	}
}

// Bytes returns the size that PyTorch sees.
func (s *Storage) Bytes() int { return s.bytes }

// Value returns the storage's content, or nil if it was never written.
func (s *Storage) Value() *tape.Value { return s.value }

// Resize keeps the leading bytes. A resize to zero frees the device memory.
func (s *Storage) Resize(bytes int) {
	s.count(bytes - s.bytes)
	s.bytes = bytes
	if bytes == 0 {
		s.Restore(nil)
	}
}

// Free says that PyTorch has let the storage go. Its memory is freed once it has no pins either.
func (s *Storage) Free() {
	s.isFreed = true
	if s.pins == 0 {
		s.Resize(0)
	}
}

// Pin keeps the storage and its value beyond Free, until Unpin.
func (s *Storage) Pin() { s.pins++ }

func (s *Storage) Unpin() {
	s.pins--
	if s.isFreed {
		s.Free()
	}
}

// set is a write. If the first write of a new tensor fails, that tensor keeps the void value and raises when it is read.
// But one from torch.empty that is filled bit by bit, as a cache is, must be left empty.
func (s *Storage) set(next *tape.Value) {
	if s.value == nil && !s.isInUse {
		s.Restore(next)
		return
	}
	s.Tape.Overwrite(s, s.value, next, s.born)
	s.value = next
}

// Restore gives the storage a value, which may be nil, in a way that is never undone.
func (s *Storage) Restore(next *tape.Value) {
	s.Tape.Replace(s.value, next)
	s.value = next
}

// content returns the type of the storage's value, or the zero Type if it has none.
func (s *Storage) content() hlo.Type {
	if s.value == nil {
		return hlo.Type{}
	}
	return s.value.Type
}

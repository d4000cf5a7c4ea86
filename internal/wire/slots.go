package wire

import (
	"math"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/tape"
)

// Slot is a tensor or a number of a call, whose words may change from call to call with no change of its signature.
type Slot struct {
	Arg      *aten.Arg
	IsTensor bool
	// at is the place of its first word after the tag, and span that of a tensor's view.
	at, span int
}

// Carry copies the slot's words from one request to another.
func (s *Slot) Carry(to, from []int) {
	switch {
	case s.IsTensor:
		to, from := to[s.at:][:abi.ViewWords], from[s.at:][:abi.ViewWords]
		to[abi.ViewStorage], to[abi.ViewOffset], to[abi.ViewOfParameter] = from[abi.ViewStorage], from[abi.ViewOffset], from[abi.ViewOfParameter]
	case s.Arg.Kind == aten.Complex:
		to[s.at], to[s.at+1] = from[s.at], from[s.at+1]
	default:
		to[s.at] = from[s.at]
	}
}

// Fill gives the slot's argument the words of a request. It reports whether a tensor is on the tape, and within its storage.
func (s *Slot) Fill(words []int, storages *Storages, on *tape.Tape) (isPlaced bool) {
	switch {
	case s.IsTensor:
		v := &s.Arg.View
		storages.Place(v, words[s.at:])
		return v.Storage.Tape == on && (v.Offset+s.span)*v.DType.Size() <= v.Storage.Bytes()
	case s.Arg.Kind == aten.Complex:
		s.Arg.Imag = math.Float64frombits(uint64(words[s.at+1]))
		fallthrough
	case s.Arg.Kind == aten.Float:
		s.Arg.Float = math.Float64frombits(uint64(words[s.at]))
	default:
		s.Arg.Int = words[s.at]
	}
	return true
}

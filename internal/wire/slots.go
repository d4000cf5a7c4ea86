package wire

import (
	"math"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
)

// Slots are the tensors and numbers of a decoded call, which may change from call to call with no change of its signature.
type Slots struct {
	tensors []tensorSlot
	numbers []numberSlot
}

type tensorSlot struct {
	view *tensor.View
	span int
}

// numberSlot knows the position of its first word after the tag.
type numberSlot struct {
	arg *aten.Arg
	at  int
}

// Count returns the number of the tensors, and View one of them, in the order of their places.
func (s *Slots) Count() int              { return len(s.tensors) }
func (s *Slots) View(i int) *tensor.View { return s.tensors[i].view }

// Carry copies the numbers from one request's words to another's.
func (s *Slots) Carry(to, from []int) {
	for _, n := range s.numbers {
		if to[n.at] = from[n.at]; n.arg.Kind == aten.Complex {
			to[n.at+1] = from[n.at+1]
		}
	}
}

// Fill gives the numbers the words of a request.
func (s *Slots) Fill(words []int) {
	for _, n := range s.numbers {
		switch n.arg.Kind {
		case aten.Complex:
			n.arg.Imag = math.Float64frombits(uint64(words[n.at+1]))
			fallthrough
		case aten.Float:
			n.arg.Float = math.Float64frombits(uint64(words[n.at]))
		default:
			n.arg.Int = words[n.at]
		}
	}
}

// Place gives the tensors their places. It reports whether all are on the tape, and within their storages.
func (s *Slots) Place(places []int, storages *Storages, on *tape.Tape) (arePlaced bool) {
	arePlaced = true
	for i, t := range s.tensors {
		v := t.view
		storages.Place(v, places[i*abi.PlaceWords:])
		arePlaced = arePlaced && v.Storage.Tape == on && (v.Offset+t.span)*v.DType.Size() <= v.Storage.Bytes()
	}
	return arePlaced
}

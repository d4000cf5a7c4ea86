package wire

import (
	"math"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/tensor"
)

// Decoder reads a request's words. Its results share memory with them and with its next use.
type Decoder struct {
	words, places []int
	arena         []aten.Arg
	Storages      *Storages
	// Slots holds those so far, and length is that of all the words.
	Slots
	length int
}

// Fresh returns a decoder whose results are its own, with room for as many as this one's.
func (d *Decoder) Fresh() *Decoder {
	return &Decoder{Storages: d.Storages, arena: make([]aten.Arg, 0, len(d.arena))}
}

func (d *Decoder) Reset(words, places []int) *Decoder {
	d.words, d.places, d.arena, d.Slots, d.length = words, places, d.arena[:0], Slots{d.tensors[:0], d.numbers[:0]}, len(words)
	return d
}

func (d *Decoder) Int() int { return d.Take(1)[0] }

func (d *Decoder) Take(count int) (taken []int) {
	taken, d.words = d.words[:count:count], d.words[count:]
	return taken
}

func (d *Decoder) Ints() []int { return d.Take(d.Int()) }

func (d *Decoder) float() float64 { return math.Float64frombits(uint64(d.Int())) }

func (d *Decoder) Text() string {
	chars := d.Ints()
	text := make([]byte, len(chars))
	for i, char := range chars {
		text[i] = byte(char)
	}
	return string(text)
}

// room reads a count of values, and returns that many empty ones.
func (d *Decoder) room() []aten.Arg {
	start, count := len(d.arena), d.Int()
	d.arena = append(d.arena, make([]aten.Arg, count)...)
	return d.arena[start : start+count : start+count]
}

func (d *Decoder) Args() []aten.Arg {
	args := d.room()
	for i := range args {
		d.arg(&args[i])
	}
	return args
}

// Call is Args for the arguments of an op. It leaves in d.Slots only what the op's signatures leave out.
func (d *Decoder) Call(op *aten.Op) []aten.Arg {
	args := d.room()
	for i := range args {
		first := len(d.numbers)
		d.arg(&args[i])
		varies := op.Varies(i, &args[i])
		kept := slices.DeleteFunc(d.numbers[first:], func(n numberSlot) bool { return !varies || !n.arg.IsNumber() })
		d.numbers = d.numbers[:first+len(kept)]
	}
	return args
}

func (d *Decoder) arg(a *aten.Arg) {
	tag := d.Int()
	at := d.length - len(d.words)
	switch tag {
	case abi.None:
	case abi.Bool:
		a.Kind, a.Int = aten.Bool, d.Int()
	case abi.Int:
		a.Kind, a.Int = aten.Int, d.Int()
	case abi.Float:
		a.Kind, a.Float = aten.Float, d.float()
	case abi.Complex:
		a.Kind, a.Float, a.Imag = aten.Complex, d.float(), d.float()
	case abi.String:
		a.Kind, a.Text = aten.String, d.Text()
	case abi.Ints:
		a.Kind, a.Ints = aten.Ints, d.Ints()
	case abi.List:
		a.Kind, a.Items = aten.List, d.Args()
	case abi.Tensor:
		d.tensor(a)
	case abi.HostScalar:
		dtype := aten.DTypeOf(d.Int())
		d.arg(a)
		if dtype == hlo.Invalid {
			a.Kind = aten.Opaque
		}
		a.View.DType = dtype
	case abi.Foreign:
		a.Kind, a.Text = aten.Foreign, d.Text()
	default:
		a.Kind = aten.Opaque
	}
	switch tag {
	case abi.Bool, abi.Int, abi.Float, abi.Complex:
		d.numbers = append(d.numbers, numberSlot{a, at})
	case abi.Tensor:
		d.tensors = append(d.tensors, tensorSlot{&a.View, a.View.Span()})
	}
}

func (d *Decoder) tensor(a *aten.Arg) {
	view := d.Take(abi.ViewWords)
	a.Kind, a.View = aten.Tensor, tensor.View{
		DType: aten.DTypeOf(view[abi.ViewDType]), Conj: view[abi.ViewConj] != 0, Neg: view[abi.ViewNeg] != 0,
		Sizes: d.Ints(), Strides: d.Ints(),
	}
	d.Storages.Place(&a.View, d.places)
	d.places = d.places[abi.PlaceWords:]
	if a.View.DType == hlo.Invalid {
		// Its bytes can still be moved.
		a.Kind, a.View.DType = aten.Opaque, hlo.Unsigned(view[abi.ViewElementSize])
	}
}

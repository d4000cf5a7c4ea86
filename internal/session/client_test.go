package session

import (
	"math"
	"testing"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tensor"
	"torchtpu-go/internal/wire"
)

// client stands in for the shim, with float32 tensors.
type client struct {
	testing.TB
	*Session
	trace int
}

type view struct {
	handle, offset int
	sizes, strides []int
}

func (v view) as(offset int, sizes, strides []int) view {
	return view{v.handle, offset, sizes, strides}
}

func (v view) reshaped(sizes ...int) view { return v.as(0, sizes, tensor.ContiguousStrides(sizes)) }

func newClient(t testing.TB) client {
	session, err := Start(bt.Host(t))
	bt.Must(t, err)
	return client{TB: t, Session: session}
}

type message struct{ words, places []int }

func plain(words ...int) message { return message{words: words} }

func encode(values ...any) (m message) {
	var r wire.Reply
	r.Add(len(values))
	for _, value := range values {
		switch value := value.(type) {
		case nil:
			r.Add(abi.None)
		case bool:
			r.Add(abi.Bool, aten.BoolArg(value).Int)
		case int:
			r.Add(abi.Int, value)
		case float64:
			r.Add(abi.Float, int(math.Float64bits(value)))
		case []int:
			r.Add(abi.Ints)
			r.AddInts(value)
		case view:
			r.Add(abi.Tensor, aten.CodeOf(hlo.Float32), 4, 0, 0)
			r.AddInts(value.sizes)
			r.AddInts(value.strides)
			m.places = append(m.places, value.handle, value.offset, 0)
		}
	}
	return message{r.Words, m.places}
}

func (c client) send(verb int, op int, m message, data []byte) (int, *wire.Decoder) {
	var reply wire.Reply
	c.Serve(&wire.Request{
		Verb: verb, Op: op, Trace: c.trace, Words: m.words, Places: m.places, DefaultDType: aten.CodeOf(hlo.Float32), Generator: &kernel.Generator{},
		Data:   func(int) []byte { return data },
		Passes: func() (int, int) { return 6, 3 },
	}, &reply)
	return reply.Status, new(wire.Decoder).Reset(reply.Words, nil)
}

func (c client) must(verb int, op int, m message, data []byte) *wire.Decoder {
	status, reply := c.send(verb, op, m, data)
	if status != abi.Done {
		c.Fatalf("verb %d gave status %d and %v", verb, status, reply)
	}
	return reply
}

func (c client) op(schema string) int {
	var text wire.Reply
	text.AddText(schema)
	return c.must(abi.Define, 0, plain(text.Words...), nil).Int()
}

func nextTensor(reply *wire.Decoder) view {
	return view{handle: reply.Take(4)[1], sizes: reply.Ints(), strides: reply.Ints()}
}

// call returns an op's first result.
func (c client) call(schema string, args ...any) view {
	return nextTensor(c.must(abi.Call, c.op(schema), encode(args...), nil))
}

func (c client) put(a bt.Array) view {
	v := view{handle: c.must(abi.Allocate, 0, plain(4*len(a.Values)), nil).Int()}.reshaped(a.Dims...)
	c.must(abi.Upload, 0, blocking(v), bt.Bytes(a.Values))
	return v
}

func (c client) get(v view) bt.Array {
	data := make([]byte, 4*hlo.Product(v.sizes))
	c.must(abi.Download, 0, blocking(v), data)
	return bt.Array{Dims: v.sizes, Values: bt.Floats(data)}
}

const (
	addSchema = "aten::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor"
	mmSchema  = "aten::mm(Tensor self, Tensor mat2) -> Tensor"
)

// blocking is the message of a transfer that waits.
func blocking(v view) message {
	m := encode(v)
	return message{append(m.words, 0), m.places}
}

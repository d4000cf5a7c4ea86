package stream_test

import (
	"encoding/binary"
	"errors"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/tape"
	"torchtpu-go/internal/tensor"
)

var vector = hlo.Type{DType: hlo.Int32, Dims: []int{4}}

// kernelOf returns one that adds two vectors and a number, and then does something more.
func kernelOf(name string, more func(*kernel.Builder, hlo.Value) hlo.Value) *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: name}}
	x := b.Input(kernel.Operand, vector).Add(b.Input(kernel.Operand, vector))
	number := b.Input(kernel.Number, hlo.Type{DType: hlo.Int32})
	if name == "checked" {
		// Bounds cannot follow a float, so this check is always in doubt.
		b.Check(kernel.Check{Message: "odd"}, x.Convert(hlo.Float32).Mul(0).Add(number.Convert(hlo.Float32)).Gt(100))
	}
	return b.Kernel(more(&b, x.Add(number)))
}

func nothingMore(_ *kernel.Builder, x hlo.Value) hlo.Value { return x }

var (
	plain = kernelOf("plain", nothingMore)
	// checked fails if its number is above 100.
	checked = kernelOf("checked", nothingMore)
	// greedy has temporaries beyond the limit.
	greedy = kernelOf("greedy", func(b *kernel.Builder, x hlo.Value) hlo.Value {
		long := x.Sum(0).BroadcastTo([]int{1 << 22}).Add(b.Iota(hlo.Int32, []int{1 << 22}, 0))
		return hlo.Sort([]hlo.Value{long}, 0, func(a, b []hlo.Value) hlo.Value { return a[0].Gt(b[0]) })[0].Narrow(0, 0, 4)
	})
	// broken does not compile.
	broken = kernelOf("broken", func(b *kernel.Builder, x hlo.Value) hlo.Value {
		return b.CustomCall("no such function", nil, []hlo.Type{vector}, x)[0]
	})
)

// client is one thread on the first device, as the session would serve it.
type client struct {
	*stream.Backend
	*stream.Stream
	caller stream.Caller
}

func start(t *testing.T) client {
	host := bt.Host(t)
	host.Environment = map[string]string{device.LimitVariable: "1MiB", "TORCH_TPU_CACHE_DIR": "off"}
	b, err := stream.Start(host)
	bt.Must(t, err)
	return client{Backend: b, Stream: b.Streams[0]}
}

func (c client) as(thread int) client {
	c.caller.Thread = thread
	return c
}

// serve runs a function as a call that uses some storages.
func (c client) serve(run func(), storages ...*tensor.Storage) error {
	return stream.Serve(&c.caller, func() error {
		c.Locked(func() {
			c.BeginCall(c.caller.Caller)
			for _, s := range storages {
				c.AwaitWriter(s.Value())
			}
			run()
		})
		return nil
	})
}

func (c client) zeros() (s *tensor.Storage) {
	cell := &tape.Cell{Type: vector}
	_ = c.Queue.Upload(cell, make([]byte, vector.Bytes()))
	_ = c.serve(func() {
		s = tensor.NewStorage(c.On(), vector.Bytes())
		s.Store(c.Adopt(cell, c.Now()))
		c.EndOp(tape.OpKind{})
	})
	return s
}

// add is x += y + number.
func (c client) add(k *kernel.Kernel, x, y *tensor.Storage, number int32) error {
	return c.serve(func() {
		c.Stream.Steps.GoOn()
		x.Store(&c.Record(k, []*tape.Value{x.Value(), y.Value()}, []uint64{uint64(number)})[0])
		c.EndOp(tape.NewOpKind(k.Name, true, false))
	}, x, y)
}

func (c client) read(x *tensor.Storage) (int32, error) {
	var r *stream.Read
	if err := c.serve(func() { r = c.BeginRead(x.Value()) }, x); err != nil {
		return 0, err
	}
	defer c.Locked(r.End)
	data := make([]byte, vector.Bytes())
	err := r.Await(&c.caller)
	if err == nil {
		err = r.CopyTo(data)
	}
	return int32(binary.LittleEndian.Uint32(data)), err
}

func (c client) flush() { _ = c.serve(c.Stream.Flush) }

// launches collects those from now on.
func (c client) launches() *[]*outcome.Launch {
	var seen []*outcome.Launch
	c.Observe = func(l *outcome.Launch, _ device.Submitted) { seen = append(seen, l) }
	return &seen
}

func (c client) require(t *testing.T, x *tensor.Storage, want int32) {
	t.Helper()
	if got, err := c.read(x); got != want || err != nil {
		t.Errorf("got %d and %v, not %d", got, err, want)
	}
}

func TestStoragesGetTheValuesThatTheyHadAtTheFailingCall(t *testing.T) {
	c := start(t)
	for k, want := range map[*kernel.Kernel]fault.Kind{checked: fault.KindOf(&checked.Checks[0]), greedy: fault.OutOfMemory, broken: fault.Runtime} {
		x, y, zero := c.zeros(), c.zeros(), c.zeros()
		bt.Must(t, errors.Join(c.add(plain, x, zero, 1), c.add(plain, y, x, 2), c.add(k, x, zero, 101), c.add(plain, y, zero, 4)))
		if _, err := c.read(y); err == nil || fault.KindOf(err) != want {
			t.Errorf("%s gave %v", k.Name, err)
		}
		c.require(t, x, 1)
		c.require(t, y, 3)
	}
}

func TestWhatIsOverwrittenAfterACheckInDoubtIsKeptUntilItsFlagsAreRead(t *testing.T) {
	c := start(t)
	x, zero, launches := c.zeros(), c.zeros(), c.launches()
	for _, k := range []*kernel.Kernel{checked, plain} {
		bt.Must(t, c.add(k, x, zero, 1))
		c.flush()
	}
	if len((*launches)[0].Program.Donations) != 0 || len((*launches)[1].Program.Donations) != 1 || c.Memory.Held != 3*vector.Bytes() {
		t.Errorf("%d bytes are held, though only the first write needs its old value", c.Memory.Held)
	}
	if c.require(t, x, 2); c.Memory.Held != 2*vector.Bytes() {
		t.Errorf("%d bytes are held after the read", c.Memory.Held)
	}
}

func TestATransactionDonatesUnlessSomethingWaitsForIt(t *testing.T) {
	c := start(t)
	for _, isRead := range []bool{false, true} {
		x, zero, launches := c.zeros(), c.zeros(), c.launches()
		bt.Must(t, errors.Join(c.Begin(&c.caller, 7), c.add(plain, x, zero, 1)))
		if c.flush(); isRead {
			c.require(t, x, 1)
		}
		_, err := c.Abandon(&c.caller)
		if c.require(t, x, 0); err != nil || (len((*launches)[0].Program.Donations) == 0) != isRead {
			t.Errorf("read %v: got %v, with the donations %v", isRead, err, (*launches)[0].Program.Donations)
		}
	}
}

func TestAPanicOfAnObserverLosesNoWork(t *testing.T) {
	c := start(t)
	c.Observe = func(*outcome.Launch, device.Submitted) { panic("broken") }
	x := c.zeros()
	if _, err := c.read(x); err != nil || c.add(plain, x, x, 3) != nil || c.Synchronize(&c.caller) == nil {
		t.Error("the panic was not raised once")
	}
	c.require(t, x, 3)
}

func TestADryRunMakesUpWhatItHasSkipped(t *testing.T) {
	c := start(t)
	x, y := c.zeros(), c.zeros()
	bt.Must(t, c.add(plain, y, y, 5))
	c.flush()
	c.Device = c.Dry
	bt.Must(t, c.add(greedy, x, y, 1))
	c.require(t, x, 0)
	c.require(t, y, 5)
	c.Device = c.Queue
	if _, err := c.read(x); err == nil {
		t.Error("a skipped value was read after the dry run")
	}
}

func TestAWaitCanBeInterrupted(t *testing.T) {
	if err := device.Signal(make(chan struct{})).Wait(func() bool { return true }); fault.KindOf(err) != fault.Interrupted {
		t.Errorf("got %v", err)
	}
}

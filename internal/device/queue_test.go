package device_test

import (
	"math"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
	"torchtpu-go/internal/hlo"
)

func never() bool { return false }

func launched(d *device.Device, kernel *graph.Kernel, operands ...*graph.Value) *graph.Value {
	output := &d.Recorder.Record(kernel, operands, nil)[0]
	output.Retain()
	d.Flush()
	return output
}

func TestALaunchThatDoesNotFitMakesOnlyLaterCallsVoid(t *testing.T) {
	runtime, err := device.Start(bt.Host(t))
	bt.Must(t, err)
	d := runtime.Devices[0]
	var huge, small graph.KernelBuilder
	pi := small.Kernel(small.Float(hlo.Float32, math.Pi))
	before := launched(d, pi)
	// A tensor counts against the limit until it is freed, even one that was never computed.
	launched(d, huge.Kernel(huge.Zeros(hlo.Float32, 1<<25, 1<<25))).Release()
	between := launched(d, pi)
	bt.Must(t, d.Idle().Wait(never))
	d.Settle()
	if first := d.TakeError(); fault.KindOf(first) != fault.OutOfMemory || d.TakeError() != nil {
		t.Fatalf("want one report of no memory, got %v", first)
	}
	after := launched(d, pi)
	bt.Must(t, d.Idle().Wait(never))

	data := make([]byte, 4)
	if err := d.BeginRead(between).CopyTo(data); fault.KindOf(err) != fault.OutOfMemory {
		t.Errorf("a void value gave %v", err)
	}
	for _, value := range []*graph.Value{before, after} {
		if err := d.BeginRead(value).CopyTo(data); err != nil || bt.Floats(data)[0] != math.Pi {
			t.Errorf("got %v and %v", bt.Floats(data), err)
		}
	}
}

func TestAWaitCanBeInterrupted(t *testing.T) {
	err := device.Fence(make(chan struct{})).Wait(func() bool { return true })
	if fault.KindOf(err) != fault.Interrupted {
		t.Errorf("got %v", err)
	}
}

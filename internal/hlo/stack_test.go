package hlo_test

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"torchtpu-go/internal/hlo"
)

//go:noinline
func growStack(frames int) int {
	if frames == 0 {
		return 0
	}
	return growStack(frames-1) + 1
}

//go:noinline
func buildOnStack() *hlo.Func {
	var b hlo.Builder
	return b.Finish(floats(&b, 2, 5).FFT())
}

// The collector moves a stack that has grown and is then little used, at whatever call it interrupts.
func TestABuilderSurvivesAMoveOfItsStack(t *testing.T) {
	var done atomic.Bool
	var builders sync.WaitGroup
	for range 4 {
		builders.Add(1)
		go func() {
			defer builders.Done()
			for !done.Load() {
				runtime.KeepAlive(growStack(3000))
				for range 200 {
					if results := buildOnStack().Results(); results[0].DType != hlo.Complex64 {
						t.Errorf("the transform gives %v", results)
					}
				}
			}
		}()
	}
	for range 60 {
		runtime.GC()
	}
	done.Store(true)
	builders.Wait()
}

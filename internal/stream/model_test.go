package stream_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	bt "torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/tensor"
)

// The model test has threads make random calls, some of which fail, and follows the rule for failure with plain integers:
// a failing call does not happen, nor does any later one of its thread until that has been given the error.

// variable is a storage, with the value that it would have on the CPU.
type variable struct {
	storage *tensor.Storage
	want    int32
}

// actor is one thread.
type actor struct {
	client
	draw *rand.Rand
	own  []*variable
	// shared is written by all threads, which take turns by its lock.
	shared *sharedVariable
	// hasFailed says that a call has failed, and that the thread has not been told.
	hasFailed bool
	raised    int
	problems  []string
}

type sharedVariable struct {
	sync.Mutex
	variable
}

// note takes what a call has returned, and reports whether the call has happened. One that waits must raise any failure.
func (a *actor) note(call string, err error, waits bool) bool {
	if err != nil && !a.hasFailed || err == nil && a.hasFailed && waits {
		a.problems = append(a.problems, fmt.Sprintf("%s gave %v", call, err))
	}
	if err != nil {
		a.hasFailed, a.raised = false, a.raised+1
	}
	return err == nil && !a.hasFailed
}

func (a *actor) pick() *variable { return a.own[a.draw.IntN(len(a.own))] }

// update adds y and a number to x, with a kernel that seldom fails. It returns the error that the call has raised.
func (a *actor) update(x, y *variable) error {
	k, number := plain, a.draw.Int32N(100)
	switch chance := a.draw.IntN(60); {
	case chance < 3:
		k, number = []*kernel.Kernel{checked, greedy, broken}[chance], 101
	case chance < 12:
		k = checked
	}
	err := a.add(k, x.storage, y.storage, number)
	if !a.note("an update", err, false) {
		return err
	}
	if a.hasFailed = number > 100; !a.hasFailed {
		x.want += y.want + number
	}
	return nil
}

func (a *actor) compare(x *variable) {
	if got, err := a.read(x.storage); a.note("a read", err, true) && got != x.want {
		a.problems = append(a.problems, fmt.Sprintf("a read gave %d, not %d", got, x.want))
	}
}

// transact makes some updates that are to happen all or not at all.
func (a *actor) transact() {
	err := a.Begin(&a.caller, 1)
	if a.note("a begin", err, false); err != nil {
		return
	}
	before := make([]int32, len(a.own))
	for i, x := range a.own {
		before[i] = x.want
	}
	for i := a.draw.IntN(4); i >= 0 && err == nil; i-- {
		if err = a.update(a.pick(), a.pick()); a.draw.IntN(3) == 0 {
			a.flush()
		}
	}
	isAbandoned := a.draw.IntN(5) == 0 && !a.hasFailed
	if isAbandoned {
		_, err = a.Abandon(&a.caller)
	} else {
		_, err = a.Commit(&a.caller, true)
	}
	if !a.note("the end of a transaction", err, true) || isAbandoned {
		for i, x := range a.own {
			x.want = before[i]
		}
	}
}

func (a *actor) act() {
	switch a.draw.IntN(12) {
	case 0:
		a.compare(a.pick())
	case 1:
		a.flush()
	case 2:
		a.transact()
	case 3, 4:
		a.shared.Lock()
		defer a.shared.Unlock()
		pair := [2]*variable{a.pick(), &a.shared.variable}
		written := a.draw.IntN(2)
		_ = a.update(pair[written], pair[1-written])
	default:
		_ = a.update(a.pick(), a.pick())
	}
}

func TestThreadsWithFailuresLeaveWhatTheCPUWould(t *testing.T) {
	c := start(t)
	for seed := range uint64(4) {
		shared, actors := &sharedVariable{variable: variable{storage: c.zeros()}}, make([]*actor, 3)
		var threads sync.WaitGroup
		for i := range actors {
			a := &actor{client: c.as(10*int(seed) + i + 1), draw: rand.New(rand.NewPCG(seed, uint64(i))), shared: shared}
			actors[i], a.own = a, []*variable{{storage: a.zeros()}, {storage: a.zeros()}}
			threads.Add(1)
			go func() {
				defer threads.Done()
				for range 100 {
					a.act()
				}
				a.note("a synchronization", a.Synchronize(&a.caller), true)
			}()
		}
		threads.Wait()
		raised := 0
		for i, a := range actors {
			for _, x := range append(a.own, &shared.variable) {
				a.compare(x)
			}
			for _, problem := range a.problems {
				t.Errorf("seed %d, thread %d: %s", seed, i, problem)
			}
			c.Locked(func() { a.own[0].storage.Free(); a.own[1].storage.Free() })
			raised += a.raised
		}
		c.Locked(shared.storage.Free)
		if bt.Must(t, c.Synchronize(&c.caller)); raised == 0 || c.Memory.Held != 0 {
			t.Errorf("seed %d: %d errors were raised, and %d bytes are still held", seed, raised, c.Memory.Held)
		}
	}
}

package device

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/graph"
)

// A thread that has ended never takes its fault, so only the latest threads' are kept.
const maxFaults = 1 << 10

// failures holds the errors of launches that have ended, until they are raised.
type failures struct {
	lock sync.Mutex
	// general is the first failure that is no thread's own, such as that of a compile.
	general error
	// undone holds the cells that kept their earlier value because of a failure. Until that is raised, the
	// script believes that they were updated, so work that uses them must not run either.
	undone map[*graph.Cell]error
	// hasUndone stays set once any cell has been undone.
	hasUndone atomic.Bool
	// faults holds the first fault in the data for each thread. On the CPU that call would have raised,
	// and the thread's later calls would not have been made.
	faults []*graph.Fault
}

func (f *failures) add(general error, salvaged *graph.Salvaged) {
	f.lock.Lock()
	defer f.lock.Unlock()
	if f.general == nil && !errors.Is(general, compile.ErrStopping) {
		f.general = general
	}
	if salvaged != nil && len(salvaged.Undone) > 0 && f.general != nil {
		maps.Copy(salvaged.Undone, f.undone)
		f.undone = salvaged.Undone
		f.hasUndone.Store(true)
	}
}

func (f *failures) addFaults(faults []*graph.Fault) {
	f.lock.Lock()
	defer f.lock.Unlock()
	for _, found := range faults {
		if f.indexOf(found.Caller.Thread) < 0 {
			f.faults = append(f.faults[max(len(f.faults)+1-maxFaults, 0):], found)
		}
	}
}

// of returns the failure behind each cell, or nil if none has one.
func (f *failures) of(cells []*graph.Cell) (errs []error) {
	f.lock.Lock()
	defer f.lock.Unlock()
	for i, cell := range cells {
		if cell.Err == nil && f.undone == nil {
			continue
		}
		if err := cmp.Or(cell.Err, f.undone[cell]); err != nil {
			errs = append(errs, make([]error, len(cells)-len(errs))...)
			errs[i] = err
		}
	}
	return errs
}

func (f *failures) indexOf(thread int) int {
	return slices.IndexFunc(f.faults, func(found *graph.Fault) bool { return found.Caller.Thread == thread })
}

// HasError reports whether a failure is known that a thread is to see.
func (f *failures) HasError(thread int) bool {
	f.lock.Lock()
	defer f.lock.Unlock()
	return f.general != nil || f.indexOf(thread) >= 0
}

// HasFault reports whether a fault in the data of some callers is yet to be raised.
func (f *failures) HasFault(matches func(graph.Caller) bool) bool {
	f.lock.Lock()
	defer f.lock.Unlock()
	return slices.ContainsFunc(f.faults, func(found *graph.Fault) bool { return matches(found.Caller) })
}

// take returns, once, the first failure that a thread is to see.
func (f *failures) take(thread int) (err error) {
	f.lock.Lock()
	defer f.lock.Unlock()
	if i := f.indexOf(thread); i >= 0 {
		found := f.faults[i]
		f.faults = slices.Delete(f.faults, i, i+1)
		found.IsSeen.Store(true)
		return found.Check
	}
	err, f.general, f.undone = f.general, nil, nil
	return err
}

// unseen returns the failures that no thread has been given.
func (f *failures) unseen() error {
	f.lock.Lock()
	defer f.lock.Unlock()
	err := f.general
	for _, found := range f.faults {
		if !found.IsSeen.Load() {
			err = errors.Join(err, found.Check)
		}
	}
	return err
}

// refusal is the error for any use of a value that a fault has reached.
func refusal(found *graph.Fault) error {
	found.IsSeen.Store(true)
	return fault.New(found.Check.Kind, "this tensor has no values, since it depends on an op that failed: %v", found.Check)
}

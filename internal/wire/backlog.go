package wire

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/tape"
)

// BacklogSize is the number of words in a Backlog.
const BacklogSize = abi.BacklogWords + abi.MostEntryWords

// Backlog is memory that the shim writes too. Its methods other than Lock need that.
type Backlog []int

// Permit lets the shim answer the calls of one caller.
type Permit struct {
	tape.Caller
	Device, Precision, Epoch, SpareBytes int
}

func (b Backlog) lockWord() *atomic.Int64 {
	return (*atomic.Int64)(unsafe.Pointer(&b[abi.BacklogLock]))
}

func (b Backlog) Lock() {
	for !b.lockWord().CompareAndSwap(0, 1) {
		runtime.Gosched()
	}
}

func (b Backlog) Unlock() { b.lockWord().Store(0) }

// Take moves the entries to the end of a list.
func (b Backlog) Take(entries []int) []int {
	entries = append(entries, b[abi.BacklogWords:][:b[abi.BacklogLength]]...)
	b[abi.BacklogLength] = 0
	return entries
}

// Grant gives a permit, in place of any other.
func (b Backlog) Grant(p *Permit) {
	b[abi.BacklogThread], b[abi.BacklogDevice], b[abi.BacklogSpareBytes] = p.Thread, p.Device, p.SpareBytes
	b[abi.BacklogInBackward], b[abi.BacklogIsDeterministic] = aten.BoolArg(p.InBackward).Int, aten.BoolArg(p.IsDeterministic).Int
	b[abi.BacklogPrecision], b[abi.BacklogEpoch], b[abi.BacklogAdded] = p.Precision, p.Epoch, 0
}

// Revoke ends the permit.
func (b Backlog) Revoke() { b[abi.BacklogThread] = 0 }

// SpareBytes returns what is left of the permit's.
func (b Backlog) SpareBytes() int { return b[abi.BacklogSpareBytes] }

// SetLargeBytes says from what size the shim is to note the line that made a tensor.
func (b Backlog) SetLargeBytes(bytes int) { b[abi.BacklogLargeBytes] = bytes }

// SetWatched says whether Go is sure to look again soon.
func (b Backlog) SetWatched(isWatched bool) { b[abi.BacklogIsWatched] = aten.BoolArg(isWatched).Int }

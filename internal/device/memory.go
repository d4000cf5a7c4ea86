package device

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/dustin/go-humanize"

	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/program"
)

// LimitVariable lets the user lower the limit.
const LimitVariable = "TORCH_TPU_MEMORY_LIMIT"

// budget is the memory that a device may use. Every figure that is held against it follows from the order
// of recording and from the compiler's account, so whether work fits never depends on timing.
type budget struct {
	// Total is the device's memory in bytes, or the user's limit. A script may have some of it withheld.
	Total    int
	withheld atomic.Int64
	advice   string
	// peak is the most that a launch has needed, with all that was held beside it.
	peak atomic.Int64
}

// newBudget takes the memory of the host, or of the process's container, if the plugin does not say what the device has.
func newBudget(hardware pjrt.Device, usersLimit int) (*budget, error) {
	stats, err := hardware.MemoryStats()
	if err != nil {
		return nil, fmt.Errorf("the backend could not say how much memory it has: %w", err)
	}
	b := &budget{Total: stats.Limit, advice: "Use a smaller batch, or free tensors."}
	if b.Total == 0 {
		var host syscall.Sysinfo_t
		_ = syscall.Sysinfo(&host)
		b.Total = int(host.Totalram) * int(host.Unit)
		// It is an error to be in no container, or in one with no limit.
		if limit, err := memlimit.FromCgroup(); err == nil && limit < uint64(b.Total) {
			b.Total = int(limit)
		}
	}
	if usersLimit < b.Total {
		b.Total, b.advice = usersLimit, b.advice+" That limit is set by "+LimitVariable+"."
	}
	return b, nil
}

// Limit returns the most that tensors and temporaries may take together, in bytes.
func (b *budget) Limit() int { return b.Total - int(b.withheld.Load()) }

// Cap lowers the limit to a fraction of the total. No launch may be waiting, or whether it fits would depend on timing.
func (b *budget) Cap(fraction float64) { b.withheld.Store(int64((1 - fraction) * float64(b.Total))) }

func size(bytes int) string { return humanize.IBytes(uint64(bytes)) }

func (b *budget) exceeded(wanted string, held int) error {
	return fault.New(fault.OutOfMemory, "tpu is out of memory. Tried to allocate %s, while tensors hold %s of the device's %s. %s",
		wanted, size(held), size(b.Limit()), b.advice+fault.See("out-of-memory"))
}

// Reserve counts storages as PyTorch does, when they are made. So the op that does not fit is never recorded, and all
// that came before stays right.
func (b *budget) Reserve(bytes, held int) error {
	if bytes > 0 && bytes > b.Limit()-held {
		return b.exceeded(size(bytes), held)
	}
	return nil
}

func (b *budget) Spare(held int) int { return b.Limit() - held }

// admit waits for a launch's executable, and returns it only if the launch fits. This comes before
// anything is donated, since a donated buffer is gone even if its launch fails.
func (b *budget) admit(launch *outcome.Launch, entry *cache.Entry) (*pjrt.Executable, error) {
	executable, err := entry.Wait()
	if err != nil {
		return nil, classify(err)
	}
	if err := b.Refusal(launch.Program, launch.Bytes, entry.Temporaries()); err != nil {
		return nil, err
	}
	return executable, nil
}

// Refusal returns an error unless a program's temporaries fit beside what is held while it runs.
func (b *budget) Refusal(p *program.Program, held, temporaries int) error {
	if held+temporaries <= b.Limit() {
		return nil
	}
	_, outputs, donated := p.Bytes()
	wanted := fmt.Sprintf("%s for the results and temporaries of %s", size(outputs-donated+temporaries), cmp.Or(strings.Join(p.Ops(), ", "), "a view"))
	return b.exceeded(wanted, held-outputs+donated)
}

// count adds a launch that fits to the peak. That is done once, by whoever first knows that it fits.
func (b *budget) count(launch *outcome.Launch, entry *cache.Entry) {
	needed := int64(launch.Bytes + entry.Temporaries())
	for peak := b.peak.Load(); needed > peak && !b.peak.CompareAndSwap(peak, needed); {
		peak = b.peak.Load()
	}
}

// surelyAdmits reports, without waiting, whether admit will succeed.
func (b *budget) surelyAdmits(launch *outcome.Launch, entry *cache.Entry) bool {
	if !Signal(entry.Ready()).IsPassed() {
		return false
	}
	_, err := entry.Wait()
	return err == nil && launch.Bytes+entry.Temporaries() <= b.Limit()
}

// Peak returns the most that a launch has needed since ResetPeak. Both count on the caller to have waited for AfterAdmissions.
func (b *budget) Peak() int  { return int(b.peak.Load()) }
func (b *budget) ResetPeak() { b.peak.Store(0) }

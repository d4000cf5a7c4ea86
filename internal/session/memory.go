package session

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/wire"
)

// CapMemory limits a device to a fraction of its memory, for the work that is recorded from now on.
func (s *Session) CapMemory(index int, fraction float64) {
	s.backend.Flush()
	queue := s.backend.Streams[index].Queue
	_ = queue.Idle().Wait(nil)
	s.backend.Locked(func() {
		queue.Cap(fraction)
		s.noteLimit()
	})
}

// memoryStats replies with a memory record. Pending work is launched first, so that its results count,
// and new programs are waited for, so that their temporaries do.
func (c core) memoryStats(request *wire.Request, d *stream.Stream, reply *wire.Reply) error {
	c.backend.Locked(d.FlushAll)
	if err := d.Queue.AfterAdmissions().Wait(request.Interrupted); err != nil {
		return err
	}
	plugin, err := d.Queue.Hardware.MemoryStats()
	if err != nil {
		return err
	}
	c.backend.Lock()
	defer c.backend.Unlock()
	if resetsPeak := request.Words[0] != 0; resetsPeak {
		d.Memory.Peak = d.Memory.Held
		d.Queue.ResetPeak()
	}
	held, peak := d.Memory.Held, max(d.Memory.Peak, d.Queue.Peak())
	memory := [abi.MemoryWords]int{
		abi.MemoryAllocated: held, abi.MemoryPeakAllocated: peak, abi.MemoryLimit: d.Queue.Limit(),
		abi.MemoryReserved: max(plugin.Reserved, held), abi.MemoryPeakReserved: max(plugin.PeakReserved, peak),
	}
	reply.Add(memory[:]...)
	return nil
}

// An error lists this many kinds of tensor.
const mostHolders = 5

// LargestTensors says what holds a device's memory, for an error. lines has the text of each site.
func (c core) LargestTensors(index int, lines []string) string {
	type kind struct{ content, line string }
	bytes, counts := map[kind]int{}, map[kind]int{}
	c.backend.Locked(func() {
		for _, s := range c.ops.Storages.All {
			if s == nil || s.Tape != c.backend.Streams[index].On() || s.Bytes() == 0 {
				continue
			}
			k := kind{content: "not yet written"}
			if v := s.Value(); v != nil && (v.IsDropped() || v.Made.IsVoid()) {
				continue
			} else if v != nil {
				k.content = fmt.Sprintf("%s %v", aten.NameOf(v.Type.DType), v.Type.Dims)
			}
			// Another thread may have met a new line since Python listed them.
			if s.Site != 0 && s.Site < len(lines) {
				k.line = ", made at " + lines[s.Site]
			}
			bytes[k], counts[k] = bytes[k]+s.Bytes(), counts[k]+1
		}
	})
	kinds := slices.SortedFunc(maps.Keys(bytes), func(a, b kind) int {
		return cmp.Or(bytes[b]-bytes[a], cmp.Compare(a.line, b.line), cmp.Compare(a.content, b.content))
	})
	text := ""
	for i, k := range kinds[:min(len(kinds), mostHolders)] {
		if i == 0 {
			text = "\nThe largest tensors are now:"
		}
		text += fmt.Sprintf("\n%10s in %s, %s%s", humanize.IBytes(uint64(bytes[k])), english.Plural(counts[k], "tensor", ""), k.content, k.line)
	}
	return text
}

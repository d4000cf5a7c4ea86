package stream

import (
	"slices"

	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/tape"
)

// download is a copy to the host that comes after so many of its thread's pending nodes. It makes no cut, so a pass that
// offloads every activation has the programs that it would have had without.
type download struct {
	*outcome.Download
	value *tape.Value
	after int
}

// Download has a value copied once it has been computed. Any wait for the thread's work includes that.
func (s *Stream) Download(v *tape.Value, d *outcome.Download) {
	t := s.own
	v.Retain()
	s.ClaimValue(v)
	d.At = t.Now().At
	if t.downloads = append(t.downloads, download{d, v, len(t.Nodes)}); len(t.Nodes) == 0 {
		s.between(t, func() { s.bindDownloads(t, 0) })
	}
}

// bindDownloads submits those that come after no more than the nodes of a cut.
func (s *Stream) bindDownloads(t *thread, count int) {
	taken := 0
	for i := range t.downloads {
		d := &t.downloads[i]
		if d.after -= count; d.after > 0 {
			continue
		}
		err := s.restore(t, []*tape.Value{d.value}, d.At)
		cell := cellOf(d.value, d.Type, err)
		if cell.HeldBackBy != t.Thread {
			s.issueHeldBack(cell)
		}
		s.submit(t, &outcome.Launch{Download: d.Download, Inputs: []*tape.Cell{cell.Use()}, Bytes: s.Memory.Held}, false)
		d.value.Release()
		taken++
	}
	t.downloads = slices.Delete(t.downloads, 0, taken)
}

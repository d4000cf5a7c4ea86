package graph

import (
	"slices"

	"torchtpu-go/internal/hlo"
)

// A batch is uploaded before it is known how its first program will want it padded. To pad it on the device would take
// a compile for each exact size, which is what padding is there to avoid. So the host keeps a copy of what may be a
// batch until its first launch, and uploads that again with the padding.

const (
	// Uploads up to this size are kept before any has had to be padded.
	smallUploadBytes = 64 << 10
	maxKeptBytes     = 64 << 20
)

// uploadKind is what the batches of a loop have in common.
type uploadKind struct {
	dtype hlo.DType
	rank  int
}

func kindOf(t hlo.Type) uploadKind { return uploadKind{t.DType, len(t.Dims)} }

// AdoptUpload is Adopt for a value that has been made from data on the host.
func (r *Recorder) AdoptUpload(t hlo.Type, data []byte) *Value {
	v := r.Adopt(t)
	// Bytes are seldom indices, and often a model's weights.
	if t.DType.IsInteger() && t.DType.Size() > 1 {
		bounds := hlo.BoundsOf(t.DType, data)
		v.bounds = &bounds
	}
	v.cell.isFromHost = true
	if (len(data) <= smallUploadBytes || r.paddedUploads[kindOf(t)]) && r.Memory.keptOnHost+len(data) <= maxKeptBytes {
		v.cell.kept, r.Memory.keptOnHost = slices.Clone(data), r.Memory.keptOnHost+len(data)
	}
	return v
}

// age forgets that the host has filled a cell.
func (c *Cell) age() {
	c.memory.keptOnHost -= len(c.kept)
	c.isFromHost, c.kept = false, nil
}

// RunsOnHost reports whether the launch is a collective that needs no program.
func (l *Launch) RunsOnHost() bool { return l.Collective != nil && l.Collective.RunsOnHost() }

// repad moves a value to a cell with the padding that a launch needs.
func (r *Recorder) repad(v *Value, t hlo.Type, user *Launch) {
	from := v.cell.Hold()
	launch := &Launch{Inputs: []*Cell{from}, Uploaded: from.kept}
	switch {
	case user.RunsOnHost():
	case from.isFromHost:
		if r.paddedUploads == nil {
			r.paddedUploads = map[uploadKind]bool{}
		}
		r.paddedUploads[kindOf(t)] = true
	default:
		// Programs have been compiled for both of these sizes, so a loop that settles has few such pairs.
		b := KernelBuilder{Label: Label{Name: "a change of padding"}}
		launch = aside(b.Kernel(b.Input(Operand, from.Type).Resize(t.Dims)), user.Sites[0], from)
	}
	v.cell = r.Memory.newCell(t)
	v.cell.made = v.made
	from.vacate()
	launch.Outputs = []*Cell{v.cell.Hold()}
	r.submit(launch)
}

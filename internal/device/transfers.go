package device

import (
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tape"
)

func (q *Queue) Upload(c *tape.Cell, data []byte) (err error) {
	c.Buffer, err = q.Hardware.Upload(data, c.Type.DType.String(), c.Type.Dims)
	return classify(err)
}

func (q *Queue) MakesUp(*tape.Cell) bool { return false }

func (q *Queue) Download(c *tape.Cell, t hlo.Type, data []byte) error {
	if c.IsVoid() {
		return c.Refusal()
	}
	if err := q.repayFor(c); err != nil {
		return err
	}
	return download(c, t, data)
}

// HostMemory returns a cell's own bytes, or nil if the host cannot read a value of the type there. It needs what Download does.
func (q *Queue) HostMemory(c *tape.Cell, t hlo.Type) ([]byte, error) {
	if err := q.repayFor(c); err != nil || !q.compiler.Target.IsOnHost || c.IsVoid() || c.Err != nil || !c.Type.Equal(t) {
		return nil, err
	}
	memory, err := c.Buffer.HostMemory(t.Bytes())
	return memory, classify(err)
}

// download copies a cell into an array that may have other padding. What the cell lacks is left as it is.
func download(cell *tape.Cell, t hlo.Type, data []byte) error {
	if cell.Err != nil {
		return cell.Err
	}
	if cell.Type.Equal(t) {
		return classify(cell.Buffer.Download(data, len(t.Dims)))
	}
	stored := make([]byte, cell.Type.Bytes())
	if err := cell.Buffer.Download(stored, len(t.Dims)); err != nil {
		return classify(err)
	}
	copyCorner(data, stored, t.Dims, cell.Type.Dims)
	return nil
}

// copyCorner copies the leading corner that two row-major arrays have in common.
func copyCorner(to, from []byte, toDims, fromDims []int) {
	if len(toDims) <= 1 {
		copy(to, from)
		return
	}
	toRow, fromRow := len(to)/toDims[0], len(from)/fromDims[0]
	for i := range min(toDims[0], fromDims[0]) {
		copyCorner(to[i*toRow:][:toRow], from[i*fromRow:][:fromRow], toDims[1:], fromDims[1:])
	}
}

// repad changes a buffer's padding by way of the host. If the host has kept the content, it is not read back.
func repad(hardware pjrt.Device, from, to *tape.Cell, kept []byte) (err error) {
	data := make([]byte, to.Type.Bytes())
	if kept != nil {
		copyCorner(data, kept, to.Type.Dims, from.Type.Dims)
	} else if err := download(from, to.Type, data); err != nil {
		return err
	}
	to.Buffer, err = hardware.Upload(data, to.Type.DType.String(), to.Type.Dims)
	return classify(err)
}

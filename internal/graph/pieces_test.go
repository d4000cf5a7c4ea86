package graph

import (
	"errors"
	"slices"
	"testing"
)

// refusingRunner refuses each piece that has one kernel, or too many, and keeps the numbers of the others.
type refusingRunner struct {
	refused  *Kernel
	most     int
	numbers  []byte
	refusals int
}

var errRefused = errors.New("refused")

func (r *refusingRunner) Run(piece *Launch) ([]byte, error) {
	if slices.Contains(piece.Program.Kernels, r.refused) || len(piece.Program.Kernels) > r.most {
		r.refusals++
		return nil, errRefused
	}
	piece.Program.Func()
	for word := range slices.Chunk(piece.Numbers, 4) {
		r.numbers = append(r.numbers, word[0])
	}
	return nil, nil
}

// twoChains updates x with the numbers 1, 3 and 5, and y with 2, 4 and 6, each in a call. The kernel for 3 is its own.
func twoChains() (launch *Launch, x, y *variable, third *Kernel) {
	r := newRecorder()
	x, y, third = newVariable(r, vector), newVariable(r, vector), plus(3)
	for i, kernel := range []*Kernel{plus(1), third, plus(1)} {
		x.call(kernel, uint64(2*i+1))
		y.call(plus(1), uint64(2*i+2))
	}
	return r.flushed(), x, y, third
}

func TestAProgramThatFailsOnlyAsAWholeRunsInPieces(t *testing.T) {
	launch, x, _, _ := twoChains()
	admits := &refusingRunner{most: 2}
	sizes := launch.Rehearse(func(piece *Launch) error { _, err := admits.Run(piece); return err }, errRefused)
	runner := &refusingRunner{most: 2}
	if launch.RunInPieces(runner, sizes); x.HasFailed() || !slices.Equal(runner.numbers, []byte{1, 2, 3, 4, 5, 6}) || runner.refusals > 0 {
		t.Errorf("pieces of %v ran the kernels %v, after %d refusals", sizes, runner.numbers, runner.refusals)
	}
}

func TestStoragesGetTheValuesThatTheyHadAtTheFailingCall(t *testing.T) {
	launch, x, y, third := twoChains()
	runner := &refusingRunner{refused: third, most: 6}
	launch.RunInPieces(runner, nil)
	if err := x.ended(); !errors.Is(err, errRefused) || !slices.Equal(runner.numbers, []byte{1, 2}) {
		t.Errorf("got %v after the kernels %v", err, runner.numbers)
	}
	if x.value.made.at != 1 || y.value.made.at != 2 || x.value.cell.Err != nil || x.Memory.Held != 2*vector.Bytes() {
		t.Errorf("the values are those of calls %d and %d, in %d bytes", x.value.made.at, y.value.made.at, x.Memory.Held)
	}
}

package graph

import (
	"errors"
	"slices"
	"testing"
)

// refusingRunner refuses each piece that has one kernel, or too many, and keeps the numbers of the others.
type refusingRunner struct {
	refused *Kernel
	most    int
	numbers []byte
	copies  int
}

var errRefused = errors.New("refused")

func (r *refusingRunner) Run(piece *Launch) ([]byte, error) {
	if slices.Contains(piece.Program.Kernels, r.refused) || len(piece.Program.Kernels) > r.most {
		return nil, errRefused
	}
	piece.Program.Func()
	for word := range slices.Chunk(piece.Numbers, 4) {
		r.numbers = append(r.numbers, word[0])
	}
	return nil, nil
}

func (r *refusingRunner) Copy(_, _ *Cell) error {
	r.copies++
	return nil
}

// twoChains updates x with the numbers 1, 3 and 5, and y with 2, 4 and 6. The kernel for 3 is its own.
func twoChains() (launch *Launch, x, y *variable, third *Kernel) {
	r := newRecorder()
	x, y, third = newVariable(r, vector), newVariable(r, vector), plus(3)
	for i, kernel := range []*Kernel{plus(1), third, plus(1)} {
		x.apply(kernel, uint64(2*i+1))
		y.apply(plus(1), uint64(2*i+2))
	}
	return r.flushed(), x, y, third
}

func TestAProgramThatFailsOnlyAsAWholeRunsInPieces(t *testing.T) {
	launch, _, _, _ := twoChains()
	runner := &refusingRunner{most: 2}
	if s := launch.Salvage(runner, nil, errRefused); s.Err != nil || len(s.Undone) > 0 || !slices.Equal(runner.numbers, []byte{1, 2, 3, 4, 5, 6}) {
		t.Errorf("got %+v after the kernels %v", s, runner.numbers)
	}
}

func TestOnlyWhatDependsOnAFailingKernelIsUndone(t *testing.T) {
	launch, x, y, third := twoChains()
	runner := &refusingRunner{refused: third, most: 6}
	s := launch.Salvage(runner, nil, errRefused)
	if s.Err != errRefused || !slices.Equal(runner.numbers, []byte{1, 2, 4, 6}) || runner.copies != 1 {
		t.Errorf("got %v after the kernels %v and %d copies", s.Err, runner.numbers, runner.copies)
	}
	if s.Undone[x.value.cell] != errRefused || s.Undone[y.value.cell] != nil || x.value.cell.Err != nil {
		t.Errorf("%v were undone", s.Undone)
	}
}

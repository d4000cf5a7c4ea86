package device

import (
	"cmp"

	"torchtpu-go/internal/graph"
)

// admitPiece says whether a piece of a launch compiles and fits.
func (q *queue) admitPiece(piece *graph.Launch) error {
	if err := q.stopped(); err != nil {
		return err
	}
	entry, _, stale := q.compiler.Get(piece.Program)
	defer entry.Release()
	_, err := q.admit(piece, entry)
	return cmp.Or(stale, err)
}

// pieceRunner runs the pieces of a launch that cannot run as a whole.
type pieceRunner struct {
	*queue
	// first is the meeting that has been held for the first collective.
	first *graph.Meeting
}

func (q *pieceRunner) Run(piece *graph.Launch) ([]byte, error) {
	entry, _, stale := q.compiler.Get(piece.Program)
	isAbandoned := false
	defer func() {
		// The plugin may still be running an abandoned executable.
		if !isAbandoned {
			entry.Release()
		}
	}()
	executable, err := q.admit(piece, entry)
	if err := cmp.Or(stale, err); err != nil {
		return nil, err
	}
	var meeting *graph.Meeting
	if piece.Collective != nil {
		if meeting, q.first = q.first, nil; meeting == nil {
			if meeting, err = meet(piece, piece.Offer()); err != nil {
				return nil, err
			}
		}
	}
	q.count(piece, entry)
	e, err := q.execute(piece, executable)
	if err != nil {
		return nil, err
	}
	defer e.verdict.Destroy()
	verdict := make([]byte, len(piece.MayFail))
	if isAbandoned, err = q.awaitExecution(e, meeting); err == nil && len(verdict) > 0 {
		err = classify(e.verdict.Download(verdict, 1))
	}
	if err != nil {
		for _, output := range piece.Outputs {
			output.Release()
		}
	}
	return verdict, err
}

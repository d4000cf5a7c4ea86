package device

import (
	"cmp"

	"torchtpu-go/internal/tape"
)

// The launches of this file are no call's work. What they fill is a value's only copy, so they run whatever has failed.

// runRepadding runs a change of padding. The host makes it if nothing else can.
func (q *Queue) runRepadding(j *job) (err error) {
	for _, input := range j.Inputs {
		err = cmp.Or(err, input.Err)
	}
	if err = cmp.Or(err, j.refusal, q.stopped()); err != nil {
		return err
	}
	if j.entry != nil {
		if j.executable, err = q.admit(j.Launch, j.entry); err == nil {
			err = q.launch(j)
		}
		if err == nil {
			return nil
		}
	}
	return repad(q.Hardware, j.Inputs[0], j.Outputs[0], j.Uploaded)
}

// recompute fills the cells of dropped values. After an error the job is as it was, and may be tried again.
func (q *Queue) recompute(j *job) error {
	// A failure may have left some inputs with no buffer. The calls that first took those were void, and earlier ones were not.
	span := &tape.Span{}
	j.Program.EachInputUse(func(input, position, _ int) {
		if err := cmp.Or(j.Inputs[input].Err, q.stopped()); err != nil {
			span.Fail(j.Calls[position], err)
		}
	})
	if span.Failure() != nil {
		p := newPieces(j.Launch, span, q.runner(nil))
		p.runBy(nil)
		p.finish()
		return nil
	}
	j.executable, j.wholeErr = q.admit(j.Launch, j.entry)
	return q.runAll(j)
}

// putOff keeps a recomputation that the plugin has refused, and fails the call that waits for it.
func (q *Queue) putOff(j *job, refusal error) {
	switch b := j.Batch; {
	case j.NeededBy == 0:
		// The read finds the arrears.
	case q.cannotBeUndone(b, j.NeededBy) && b.Span.FailedAt() > b.Last:
		b.Span.FailLate(errInArrears(refusal))
		q.isOwing = true
	default:
		b.Span.Fail(j.NeededBy, refusal)
	}
	q.arrears.owe(j)
}

// runDownload leaves the host's memory as it is if the call is void. All earlier launches have ended, so their flags can tell.
func (q *Queue) runDownload(j *job) error {
	d := j.Download
	defer close(d.Done)
	if q.ReadFlags(); d.At >= j.Batch.Span.FailedAt() {
		return nil
	}
	return cmp.Or(q.stopped(), q.Download(j.Inputs[0], d.Type, d.Data))
}

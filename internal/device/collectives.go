package device

import (
	"slices"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/outcome"
	"torchtpu-go/internal/pjrt"
)

func meet(launch *outcome.Launch, offer kernel.Offer) (*kernel.Meeting, error) {
	meeting, err := launch.Collective.Meet(offer)
	return &meeting, err
}

// issueCollective issues a job that other ranks take part in. If its first collective is void or cannot run, the group
// fails on every rank, and only the calls before that collective run.
func (q *Queue) issueCollective(j *job) error {
	q.ReadFlags()
	span, first, offer := j.Batch.Span, j.FirstCollective(), j.Offer()
	switch {
	case span.FailedAt() <= slices.Max(j.Calls):
		// A rank that cannot launch still tells the others so.
		offer = kernel.Offer{}
	case j.wholeErr != nil:
		offer.Joined = nil
	}
	meeting, err := j.meeting, j.meetingErr
	if j.meeting = nil; meeting == nil || offer.Key == nil {
		meeting, err = meet(j.Launch, offer)
	}
	switch {
	case offer.Key == nil:
		// The collective cannot run without the call that has failed.
		f := *span.Failure()
		f.At = first
		span.Note(f)
	case j.RunsOnHost():
		// Later launches run meanwhile, so its failure is a late one.
		if err != nil {
			return err
		}
		return exchangeOnHost(q.Hardware, j.Launch, meeting)
	case err != nil:
		span.Fail(first, err)
	case j.MayRunApart() && !meeting.Joins:
		if j.flags = runApart(j.Launch, q.runner(meeting)); span.FailedAt() <= slices.Max(j.Calls) {
			_, _ = meet(j.Launch, kernel.Offer{})
		}
		return nil
	default:
		j.meeting = meeting
		if err = q.launch(j); err == nil {
			return nil
		}
		span.Fail(first, err)
		_, _ = meet(j.Launch, kernel.Offer{})
	}
	j.flags = runInPieces(j.Launch, q.runner(nil), nil)
	return nil
}

// exchangeOnHost runs a collective on the CPU plugin's own memory, in place if its input is donated. The output has
// a buffer only if it succeeds.
func exchangeOnHost(hardware pjrt.Device, launch *outcome.Launch, meeting *kernel.Meeting) (err error) {
	from, to := launch.Inputs[0], launch.Outputs[0]
	input, err := from.Buffer.HostMemory(from.Type.Bytes())
	if err != nil {
		return classify(err)
	}
	var buffer pjrt.Buffer
	if len(launch.Program.Donations) > 0 {
		// The earlier launches that read the input have ended: see job.mustFollow.
		buffer, from.Buffer = from.Buffer, pjrt.Buffer{}
		launch.MarkTaken()
	} else if buffer, err = hardware.Allocate(to.Type.DType.String(), to.Type.Dims); err != nil {
		return classify(err)
	}
	isAbandoned := false
	output, err := buffer.HostMemory(to.Type.Bytes())
	if err == nil {
		isAbandoned, err = meeting.Await(func() error { return launch.Collective.Run(input, output) })
	}
	switch {
	case err == nil:
		to.Buffer = buffer
	case isAbandoned:
		from.Hold()
	default:
		buffer.Destroy()
	}
	return classify(err)
}

// awaitExecution gives up on a collective that a rank has left halfway, or never came to. Nothing can run after it.
// meeting is nil for any other launch.
func (q *Queue) awaitExecution(e *execution, meeting *kernel.Meeting) (isAbandoned bool, err error) {
	if stuck := q.stuck.Load(); stuck != nil {
		return true, *stuck
	}
	if meeting == nil {
		return false, e.await()
	}
	if isAbandoned, err = meeting.Await(e.await); isAbandoned {
		q.stuck.Store(&err)
	}
	return isAbandoned, err
}

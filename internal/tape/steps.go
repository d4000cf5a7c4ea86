package tape

// A step is one round of the script's loop. Sizes that differ within a step are a network's stages, and sizes that differ
// from step to step are worth padding. A step ends with the optimizer's. A loop that has no optimizer ends a step
// when it comes round: when an op takes a weight again, starts again from the same data or from none, or appends to
// a tensor a second time.
//
// Only the ops count. A read does not, so a print changes no step.

// Steps counts the steps of a process. The zero Steps is ready for use.
type Steps struct {
	ended int
	// clock counts the ops. These hold its time when the step began, when an op last computed on the step's results,
	// when one last took a weight, and when that weight was made.
	clock, began, wentOn, tookWeight, weightBorn int
	// isDone says that a backward pass has ended, so that the next start is that of another step.
	isDone bool
	// makers holds the last use of each kind of op that takes no tensor.
	makers map[uint64]Use
}

// Use is the last time that an op took a storage as its weight, or started from it.
type Use struct {
	time int
	kind uint64
	// edges counts those that led to a parameter in autograd's graphs.
	edges int32
}

// Now returns the number of the present step, from one up.
func (s *Steps) Now() int { return s.ended + 1 }

// End ends the present step, unless it is empty.
func (s *Steps) End() {
	if s.clock > s.began {
		s.ended, s.began, s.isDone = s.ended+1, s.clock, false
	}
}

// EndBackward notes the end of a backward pass.
func (s *Steps) EndBackward() { s.isDone = true }

// HasComputed reports whether a kernel of the present step has made a value, which may be nil.
func (s *Steps) HasComputed(v *Value) bool { return v != nil && v.born > s.began && !v.isUpload }

// GoOn notes an op that goes on with the work of its step.
func (s *Steps) GoOn() {
	s.clock++
	s.wentOn = s.clock
}

// TakeWeight notes an op that takes a model's weight. Each layer has its own, so the same one means another round. But if autograd
// has kept the earlier use too, as it does for a recurrent cell or several crops, one backward pass is to follow them both.
func (s *Steps) TakeWeight(last *Use, kind uint64, weight *Value) {
	s.note(last, kind, weight.Edges <= last.edges)
	last.edges, s.wentOn, s.tookWeight, s.weightBorn = weight.Edges, s.clock, s.clock, weight.born
}

// appendTo notes a kernel that appends to a value. Between the appends of a dense network there are weights.
func (s *Steps) appendTo(v *Value) {
	if v.isAppended && s.HasComputed(v) && s.tookWeight < v.born {
		s.End()
		s.GoOn()
	}
}

// Start notes an op that takes nothing which its step has computed. last is that of its first tensor.
func (s *Steps) Start(last *Use, kind uint64) {
	// Every layer of a model may make a mask or a constant, so a repeat does not count if a layer has run since.
	s.note(last, kind, s.tookWeight < last.time || s.weightBorn >= last.time)
	s.wentOn = s.clock
}

// Make notes an op that takes no tensor, such as an upload.
func (s *Steps) Make(kind uint64) {
	if s.makers == nil {
		s.makers = map[uint64]Use{}
	}
	last, wentOn := s.makers[kind], s.wentOn
	if last.time > max(s.began, wentOn) {
		// The parts of a batch arrive one after the other.
		s.clock++
		return
	}
	s.Start(&last, kind)
	s.makers[kind], s.wentOn = last, wentOn
}

func (s *Steps) note(last *Use, kind uint64, repeatCounts bool) {
	if s.isDone || repeatCounts && last.time > s.began && last.kind == kind {
		s.End()
	}
	s.clock++
	last.time, last.kind = s.clock, kind
}

package graph

// CutThread returns the thread whose work a cut is launching. That need not be the caller's thread.
func (r *Recorder) CutThread() int { return int(r.thread) }

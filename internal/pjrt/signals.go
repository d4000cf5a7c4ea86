package pjrt

/*
#include <pthread.h>
#include <signal.h>

// The signals that a thread's own fault raises are left alone, since blocking one ends the process.
static void block_signals(sigset_t* before) {
	sigset_t blocked;
	sigfillset(&blocked);
	const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT};
	for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&blocked, faults[i]);
	pthread_sigmask(SIG_BLOCK, &blocked, before);
}
*/
import "C"

import "runtime"

// WithoutSignals runs start, and keeps signals away from the threads that it creates. The kernel
// gives a signal to some other thread of the process instead.
//
// The CPU plugin's workers need this. Its matmul kernels come from oneDNN, and some of them point
// the stack at a block of the heap while they run. A signal's frame is then written below that block.
// Go's own threads are safe, since each has a stack for signals.
func WithoutSignals(start func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before C.sigset_t
	C.block_signals(&before)
	defer C.pthread_sigmask(C.SIG_SETMASK, &before, nil)
	start()
}

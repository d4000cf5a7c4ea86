// Command libtorchtpu is the Go core as a C library. It holds the C ABI, and nothing else.
package main

/*
#cgo CFLAGS: -I${SRCDIR}/../../internal/abi
#include <stdlib.h>
#include <abi.h>

static inline int poll_interrupt(tt_exchange* exchange) { return exchange->interrupted(); }
static inline tt_passes ask_passes(tt_exchange* exchange) { return exchange->passes(); }
*/
import "C"

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/session"
	"torchtpu-go/internal/wire"
)

// The shim's generators are used in place, so each line fails to compile if the layouts differ.
var (
	_ [unsafe.Sizeof(C.tt_generator{})]byte          = [unsafe.Sizeof(kernel.Generator{})]byte{}
	_ [unsafe.Offsetof(C.tt_generator{}.seed)]byte   = [unsafe.Offsetof(kernel.Generator{}.Seed)]byte{}
	_ [unsafe.Offsetof(C.tt_generator{}.offset)]byte = [unsafe.Offsetof(kernel.Generator{}.Offset)]byte{}
)

// current is set by the command "start", before the shim sends anything.
var current *session.Session

// frame is the Go side of an exchange. Frames are pooled, so that a call allocates none.
type frame struct {
	exchange *C.tt_exchange
	request  wire.Request
	reply    wire.Reply
}

var frames = sync.Pool{New: func() any {
	f := &frame{}
	f.request.Data = func(bytes int) []byte { return unsafe.Slice((*byte)(f.exchange.data), bytes) }
	f.request.Interrupted = func() bool { return C.poll_interrupt(f.exchange) != 0 }
	f.request.Passes = func() (ofMatMuls, ofConvolutions int) {
		passes := C.ask_passes(f.exchange)
		return int(passes.matmul), int(passes.convolution)
	}
	return f
}}

//export torchtpu_exchange
func torchtpu_exchange(exchange *C.tt_exchange) {
	f := frames.Get().(*frame)
	f.exchange = exchange
	r := &f.request
	r.Verb, r.Op, r.Device, r.Trace = int(exchange.verb), int(exchange.op), int(exchange.device), int(exchange.trace)
	r.InBackward, r.Probed, r.DefaultDType = exchange.in_backward != 0, exchange.probed != 0, int(exchange.default_dtype)
	r.Thread, r.Traced, r.AtFullPrecision = int(exchange.thread), exchange.traced != 0, exchange.at_full_precision != 0
	r.IsDeterministic = exchange.is_deterministic != 0
	r.Site, r.Generator = int(exchange.site), (*kernel.Generator)(unsafe.Pointer(exchange.generator))
	r.Words = unsafe.Slice((*int)(unsafe.Pointer(exchange.words)), exchange.word_count)
	r.Places = unsafe.Slice((*int)(unsafe.Pointer(exchange.places)), exchange.place_words)
	r.WantsPrediction, r.Peers = exchange.wants_prediction != 0, nil
	if exchange.peers != nil {
		r.Peers = shimPeers{exchange.peers, exchange.data}
	}
	current.Serve(r, &f.reply)

	count := C.int64_t(len(f.reply.Words))
	if count > exchange.reply_capacity {
		exchange.reply = (*C.int64_t)(C.malloc(C.size_t(8 * count)))
	}
	copy(unsafe.Slice((*int)(unsafe.Pointer(exchange.reply)), count), f.reply.Words)
	exchange.prediction_words = C.int64_t(f.reply.PredictionWords)
	exchange.status, exchange.reply_count = C.int64_t(f.reply.Status), count-exchange.prediction_words
	if f.reply.Warning != nil {
		exchange.warning = C.CString(*f.reply.Warning)
	}
	frames.Put(f)
}

//export torchtpu_watch
func torchtpu_watch(isFull C.int64_t) { current.Watch(isFull != 0) }

// torchtpu_backlog gives the session memory for its backlog that the shim may keep.
//
//export torchtpu_backlog
func torchtpu_backlog() *C.int64_t {
	words := (*C.int64_t)(C.calloc(wire.BacklogSize, C.sizeof_int64_t))
	current.UseBacklog(unsafe.Slice((*int)(unsafe.Pointer(words)), wire.BacklogSize))
	return words
}

// A settled loop keeps only a few megabytes alive, so Go would collect after every few hundred ops. This array, which is never
// touched, makes that rarer. It takes about 3% off the time of the narrow Llama's token in the benchmarks.
var ballast = make([]byte, 8<<20)

// torchtpu_command answers a JSON command with JSON, which the caller passes to torchtpu_free.
//
//export torchtpu_command
func torchtpu_command(command *C.char) *C.char {
	return C.CString(string(answer([]byte(C.GoString(command)))))
}

//export torchtpu_stop
func torchtpu_stop(status C.int) C.int {
	say := func(text string) { fmt.Fprintln(os.Stderr, "torchtpu:", text) }
	isBusy, unread := current.Stop(status == 0, say)
	switch {
	case unread != nil:
		say("work whose result was never read failed: " + unread.Error())
		return cmp.Or(status, 1)
	case isBusy:
		return status
	}
	return -1
}

//export torchtpu_free
func torchtpu_free(text *C.char) { C.free(unsafe.Pointer(text)) }

func main() { runtime.KeepAlive(ballast) }

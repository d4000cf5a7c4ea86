// The C ABI between the shim and the Go core.
//
// Requests and replies carry 64-bit words. A list of ints is its length and then its items, text is
// such a list of bytes, and "values" is a count and then that many values, each led by a tag.
#pragma once

#include <stdint.h>

// What a request asks for: its words, and after the arrow those of a reply that is TT_DONE.
enum {
  TT_DEFINE,         // the schema's text -> op id
  TT_CALL,           // values -> one tagged value for each result
  TT_ALLOCATE,       // bytes -> storage handle
  TT_RESIZE,         // storage handle, bytes
  TT_UPLOAD,         // values: one tensor. `data` holds its elements in row-major order
  TT_DOWNLOAD,       // the same
  TT_SYNCHRONIZE,    // nothing
  TT_BEGIN_TRACE,    // the call's values -> trace id, and a stand-in for each tensor on the device
  TT_END_TRACE,      // values: the decomposition's results
  TT_ABANDON_TRACE,  // whether it is a refusal, its text: empty if there is no decomposition
  TT_FALL_BACK,      // the reason's text
  TT_END_FALL_BACK,  // the reason's text, the nanoseconds that it took
  TT_DRAW_KEY,       // nothing -> the next key of the generator
  TT_MEMORY_STATS,   // whether to reset the peak -> allocated, its peak, reserved, its peak, limit
  TT_EVENT,          // an action, the event's handle -> what the action gives
  TT_JOIN,           // rank, timeout in ms, the job's ranks -> group id, whether it uses the host
  TT_LEAVE,          // group id
  TT_COLLECT,        // group id, the call's name, ReduceOp, peer, width, values: inputs, outputs
  TT_CENSUS,         // whether a step ends, values: parameters, gradients, optimizer state
  TT_AWAIT_CHECKS,   // nothing
  TT_VERB_COUNT
};

// The actions on an event. Handle zero stands for all work so far.
enum {
  TT_RECORD_EVENT,  // -> a new handle, in place of the given one
  TT_QUERY_EVENT,   // -> whether it has been reached
  TT_AWAIT_EVENT,
  TT_TIME_EVENT,  // -> when it was reached, in nanoseconds
  TT_DROP_EVENT,
  TT_EVENT_ACTION_COUNT
};

// How a request was answered, with the words of the reply.
enum {
  TT_DONE,
  TT_FAILED,           // error kind, text
  TT_NEEDS_RESIZE,     // argument, sizes, strides: resize that out= tensor, and call again
  TT_NEEDS_PROBE,      // let the CPU kernel raise if it would, and call again with `probed` set
  TT_NEEDS_TRACE,      // trace the op's decomposition, and call again with `traced` set
  TT_NEEDS_COMPOSITE,  // run PyTorch's own composite kernel
  TT_NEEDS_CPU,        // the reason's text: fall back
  // Whether the data is at fault, whether the rule panicked, the reason's text: let the CPU kernel
  // raise.
  TT_REJECTED,
  TT_STATUS_COUNT
};

enum {
  TT_RUNTIME_ERROR = 1,
  TT_INDEX_ERROR,
  TT_VALUE_ERROR,
  TT_NOT_IMPLEMENTED,
  TT_OUT_OF_MEMORY,
  TT_LINALG_ERROR,
  TT_DISTRIBUTED_ERROR,
  TT_INTERRUPTED
};

// The tag of a value, with the words that follow it.
enum {
  TT_NONE,
  TT_BOOL,     // 0 or 1
  TT_INT,      // the int
  TT_FLOAT,    // the double's bits
  TT_COMPLEX,  // the bits of both parts
  TT_STRING,   // text
  TT_INTS,     // a list of ints
  TT_LIST,     // values
  // In a request: storage handle, dtype, element size, conj, neg, whether it views a
  // parameter, offset, sizes, strides.
  // In a reply: the handle and bytes of a new storage, dtype, sizes, strides.
  TT_TENSOR,
  TT_HOST_SCALAR,  // dtype, a tagged number: a CPU tensor with no dimensions
  TT_FOREIGN,      // its device's text: any other tensor that is not ours
  TT_OPAQUE,       // something that Go has no use for
  TT_ARGUMENT,     // in a reply: the position of the argument to return
  TT_TAG_COUNT
};

typedef struct {
  uint64_t seed, offset;
} tt_generator;

// The ways in which the ranks of a group exchange host memory.
enum {
  TT_ALL_REDUCE,
  TT_ALL_GATHER,
  TT_REDUCE_SCATTER,
  TT_ALL_TO_ALL,
  TT_BROADCAST,
  TT_SEND,
  TT_RECEIVE,
  TT_PRIMITIVE_COUNT
};

typedef struct {
  // `argument` is the ReduceOp, the root or the peer. `input` and `output` may be the same memory.
  int64_t primitive, argument, dtype;
  void *input, *output;
  int64_t input_bytes, output_bytes;
} tt_transfer;

// Go calls these from its own threads. Each returns null, or a failure's text for Go to free.
typedef char* (*tt_peers)(void* group, const tt_transfer* transfer);
// With a value, this sets a key of torch's store. Without, it gets one for Go to free, if it is
// set.
typedef char* (*tt_store)(const char* key, char** value, int64_t* size);

// One message and its answer. Go grows `reply` with realloc, and the shim frees it and `warning`.
typedef struct {
  int64_t verb, op, device, trace, thread, in_backward, probed, traced, default_dtype, site;
  tt_generator* generator;
  const int64_t* words;
  int64_t word_count;
  // Host memory, or for TT_JOIN the first argument of `peers`.
  void* data;
  tt_peers peers;
  // Polled on the calling thread during a wait. Not zero ends the wait with TT_INTERRUPTED.
  int (*interrupted)(void);

  int64_t status;
  int64_t* reply;
  int64_t reply_count, reply_capacity;
  char* warning;
} tt_exchange;

// The C ABI of the shim and the Go core. Nothing in it is declared anywhere else: C++ includes it,
// Go takes its constants through cgo, and Python reads the functions' types from it. It lies in a
// Go package, because Go's build cache does not notice a change to a header outside one.
//
// Requests and replies carry 64-bit words. A list of ints is its length and then its items, text is
// such a list of bytes, and "values" is a count and then that many values, each led by a tag.
#pragma once

#include <stdint.h>

// What a request asks for: its words, and after the arrow those of a reply that is TT_DONE.
enum {
  TT_DEFINE,          // the schema's text -> op id, whether it heeds the settings for precision
  TT_CALL,            // values -> one tagged value for each result
  TT_ALLOCATE,        // bytes -> storage handle
  TT_RESIZE,          // storage handle, bytes
  TT_UPLOAD,          // values: one tensor. Whether not to block. `data` is in row-major order
  TT_DOWNLOAD,        // the same -> a ticket, if it is not yet done
  TT_AWAIT_DOWNLOAD,  // a ticket or zero -> the ticket up to which all are done
  TT_SYNCHRONIZE,     // nothing
  TT_BEGIN_TRACE,     // the call's values -> trace id, and a stand-in for each tensor on the device
  TT_END_TRACE,       // values: the decomposition's results
  TT_ABANDON_TRACE,   // whether it is a refusal, its text: empty if there is no decomposition
  TT_FALL_BACK,       // the reason's text
  TT_END_FALL_BACK,   // the reason's text, the nanoseconds that it took
  TT_DRAW_KEY,        // nothing -> the next key of the generator
  TT_MEMORY_STATS,    // whether to reset the peak -> a memory record
  TT_EVENT,           // an action, the event's handle -> what the action gives
  TT_JOIN,            // a join record, the job's ranks -> group id
  TT_LEAVE,           // group id -> whether its peers are still in use
  TT_COLLECT,         // a collect record, values: inputs, outputs
  TT_POST,            // a post record -> the messages that are due, as a list of ints
  TT_NOTE_ROLES,      // whether a step ends, values: parameters, gradients, optimizer state
  TT_STEP,            // an action, the step's id -> what the action gives
  TT_FIND_VOID,  // values: a list of tensors -> for each, whether a failure has left it no values
  TT_GRAPH,      // an action, the graph's id -> what the action gives
  TT_SHARE,    // values: one tensor -> an id and its storage's address, if the host can reach that
  TT_UNSHARE,  // that id
  TT_HAND_OVER,  // nothing. The backlog is to be recorded while the caller goes on.
};

// The actions on a graph that is captured and replayed. The id zero stands for none.
enum {
  TT_BEGIN_GRAPH,  // -> a new id. The given one must be zero, and `generator` the device's default.
  TT_END_GRAPH,
  TT_REQUIRE_GRAPH,  // fails unless the graph could be replayed
  TT_REPLAY_GRAPH,
  TT_DUMP_GRAPH,  // -> its program's text
  TT_DROP_GRAPH,
};

// The actions on a step, whose calls happen all or none. Ids rise within a thread.
enum {
  TT_BEGIN_STEP,
  TT_PAUSE_STEP,  // -> whether it had written nothing, and has therefore been ended
  // These two -> the thread's oldest step that may yet be undone or zero, whether ranks have met
  TT_END_STEP,
  TT_END_OPTIMIZER_STEP,
  TT_ABANDON_STEP,  // -> whether it has left void gradients
};

// The actions on an event. Handle zero stands for all work so far.
enum {
  TT_RECORD_EVENT,  // -> a new handle, in place of the given one
  TT_QUERY_EVENT,   // -> whether it has been reached
  TT_AWAIT_EVENT,
  TT_TIME_EVENT,  // -> when it was reached, in nanoseconds
  TT_DROP_EVENT,
};

// How a request was answered, with the words of the reply.
enum {
  TT_DONE,
  // Error kind, text. If Python has state to undo: the thread's first void step or zero, and
  // whether there may be void gradients.
  TT_FAILED,
  // An argument, whether to leave out the warning, sizes, strides: resize that out= tensor, and
  // call again.
  TT_NEEDS_RESIZE,
  // The longest that a dimension of its zeros need be: let the CPU kernel raise or warn if it
  // would, and call again with `probed` set.
  TT_NEEDS_PROBE,
  TT_NEEDS_TRACE,      // trace the op's decomposition, and call again with `traced` set
  TT_NEEDS_COMPOSITE,  // run PyTorch's own composite kernel
  TT_NEEDS_CPU,        // the reason's text: fall back
  // Whether the data is at fault, whether the rule panicked, the reason's text: let the CPU kernel
  // raise.
  TT_REJECTED,
};

// The kind of an error, which chooses its Python exception.
enum {
  TT_RUNTIME_ERROR = 1,
  TT_INDEX_ERROR,
  TT_VALUE_ERROR,
  TT_NOT_IMPLEMENTED,
  TT_OUT_OF_MEMORY,
  TT_LINALG_ERROR,
  TT_DISTRIBUTED_ERROR,
  TT_INTERRUPTED,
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
  TT_TENSOR,   // a view record in a request, or a result record in a reply, then sizes and strides
  TT_HOST_SCALAR,  // dtype, a tagged number: a CPU tensor with no dimensions
  TT_FOREIGN,      // its device's text: any other tensor that is not ours
  TT_OPAQUE,       // something that Go has no use for
  TT_ARGUMENT,     // in a reply: the position of the argument to return
};

// A record is a fixed number of words, which both sides reach by these names.

enum { TT_VIEW_DTYPE, TT_VIEW_ELEMENT_SIZE, TT_VIEW_CONJ, TT_VIEW_NEG, TT_VIEW_WORDS };

// Each view has a place. A request lists them apart from its words, so that a loop repeats those.
enum {
  TT_PLACE_STORAGE,
  TT_PLACE_OFFSET,
  // Zero, unless the tensor views a leaf that needs a gradient. Then it is one, plus, while
  // autograd records, the number of edges that lead to that leaf in its graphs.
  TT_PLACE_OF_PARAMETER,
  TT_PLACE_WORDS,
};

// A result has a new storage.
enum { TT_RESULT_STORAGE, TT_RESULT_BYTES, TT_RESULT_DTYPE, TT_RESULT_WORDS };

enum {
  TT_MEMORY_ALLOCATED,
  TT_MEMORY_PEAK_ALLOCATED,
  TT_MEMORY_RESERVED,
  TT_MEMORY_PEAK_RESERVED,
  TT_MEMORY_LIMIT,
  TT_MEMORY_WORDS,
};

// A prediction lets the shim give a reply again, to any call with the same words and settings. Its
// record is followed by a list of ints: the places that such a call writes. Another that has the
// storage of one of those needs Go's answer.
enum {
  TT_PREDICTION_ID,
  // These two are the backlog's, as they must be for the prediction to hold.
  TT_PREDICTION_EPOCH,
  TT_PREDICTION_PRECISION,
  // The number of new storages, their size, and the number of random keys that the call draws.
  TT_PREDICTION_STORAGES,
  TT_PREDICTION_BYTES,
  TT_PREDICTION_KEYS,
  TT_PREDICTION_WORDS,
};

// The backlog holds what the shim has answered by itself, and Go has yet to record. It is this
// record, and then the entries. Either side sets the lock to one while it uses any other word.
enum {
  TT_BACKLOG_LOCK,
  // The words of the entries, and those that have been added since Go last answered a request.
  TT_BACKLOG_LENGTH,
  TT_BACKLOG_ADDED,
  // Not zero while Go is sure to look at the backlog soon.
  TT_BACKLOG_IS_WATCHED,
  // The size from which the line that made a storage is noted.
  TT_BACKLOG_LARGE_BYTES,
  // Any thread may add a free. The rest is Go's permit for calls and allocations, which holds for
  // one caller. The thread is zero if there is none.
  TT_BACKLOG_THREAD,
  TT_BACKLOG_DEVICE,
  TT_BACKLOG_IN_BACKWARD,
  TT_BACKLOG_IS_DETERMINISTIC,
  // It differs for each precision that the user may choose, and is among a call's settings.
  TT_BACKLOG_PRECISION,
  // Only the predictions of this epoch hold.
  TT_BACKLOG_EPOCH,
  // The size of the new storages that are sure to fit.
  TT_BACKLOG_SPARE_BYTES,
  TT_BACKLOG_WORDS,
};

// The entries have room for this many words. The shim's own storages have the handles up to the
// second number.
enum { TT_MOST_ENTRY_WORDS = 65536, TT_LAST_OWN_HANDLE = 65536 };

// The first word of an entry, with those that follow it. From the last on, it is a prediction's id.
enum {
  TT_FREED,      // storage handle
  TT_MADE_AT,    // storage handle, site
  TT_ALLOCATED,  // bytes, storage handle
  TT_PREDICTED,  // site, the generator's seed and offset, the handles of the new storages, places
};

enum { TT_JOIN_RANK, TT_JOIN_TIMEOUT_MS, TT_JOIN_IS_LATE, TT_JOIN_WORDS };

enum {
  TT_COLLECT_GROUP,
  TT_COLLECT_FUNCTION,
  TT_COLLECT_REDUCTION,
  TT_COLLECT_PEER,
  TT_COLLECT_WIDTH,
  TT_COLLECT_WORDS,
};

// The shim numbers the messages of `send` and `recv` upwards, and holds their tensors.
enum { TT_POST_GROUP, TT_POST_ACTION, TT_POST_PEER, TT_POST_MESSAGE, TT_POST_WORDS };

// The actions of a post.
enum { TT_ADD_SEND, TT_ADD_RECEIVE, TT_AWAIT_RECEIVE, TT_BEGIN_BATCH, TT_END_BATCH };

// The functions of torch.distributed.
enum {
  TT_DIST_ALL_GATHER,
  TT_DIST_ALL_REDUCE,
  TT_DIST_ALL_TO_ALL,
  TT_DIST_BARRIER,
  TT_DIST_BROADCAST,
  TT_DIST_GATHER,
  TT_DIST_RECV,
  TT_DIST_REDUCE,
  TT_DIST_REDUCE_SCATTER,
  TT_DIST_SCATTER,
  TT_DIST_SEND,
};

// The reductions. The shim asserts that these are the values of PyTorch's ReduceOp.
enum { TT_SUM, TT_AVERAGE, TT_PRODUCT, TT_MIN, TT_MAX, TT_AND, TT_OR, TT_XOR };

typedef struct {
  uint64_t seed, offset;
} tt_generator;

// Each random key adds this to the offset. Code that sets offsets counts on torch.cuda's four.
enum { TT_OFFSET_PER_KEY = 4 };

// The ways in which the ranks of a group exchange host memory.
enum {
  TT_ALL_REDUCE,
  TT_ALL_GATHER,
  TT_REDUCE_SCATTER,
  TT_ALL_TO_ALL,
  TT_BROADCAST,
  TT_SEND,
  TT_RECEIVE,
  TT_COMPARE,
  TT_RAISE_FLAG,
  TT_CHECK_FLAG,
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

// The bfloat16 passes that PyTorch's settings ask of a float32 product: one, three or six.
typedef struct {
  int64_t matmul, convolution;
} tt_passes;

// One message and its answer. If `reply` is too short, Go points it to memory from malloc instead.
// The shim frees that, and `warning`.
typedef struct {
  int64_t verb, op, device, trace, thread, in_backward, probed, traced, default_dtype, site;
  // Not zero within an op whose matmuls are only a means to it.
  int64_t at_full_precision;
  // Not zero under torch.use_deterministic_algorithms(True).
  int64_t is_deterministic;
  tt_generator* generator;
  const int64_t *words, *places;
  int64_t word_count, place_words;
  // Not zero for a call that has come before, if the shim would like a prediction of it.
  int64_t wants_prediction;
  // Host memory, or for TT_JOIN the first argument of `peers`.
  void* data;
  tt_peers peers;
  // Polled on the calling thread during a wait. Not zero ends the wait with TT_INTERRUPTED.
  int (*interrupted)(void);
  // Called on the calling thread, and only for an op that heeds the answer.
  tt_passes (*passes)(void);

  int64_t status;
  int64_t* reply;
  int64_t reply_count, reply_capacity;
  char* warning;
  // The number of words after the reply that are a prediction.
  int64_t prediction_words;
} tt_exchange;

#ifdef __cplusplus
// Only within one namespace is a definition that differs from its declaration an error.
namespace torchtpu {
extern "C" {
#endif
#pragma GCC visibility push(default)

// The core's functions. Python hands the last four to the shim. A command and its answer are JSON,
// and the answer is to be passed to torchtpu_free.
char* torchtpu_command(char* command);
void torchtpu_free(char* text);
void torchtpu_use_store(tt_store store);
void torchtpu_exchange(tt_exchange* request);
// Has Go look at the backlog soon, or at once if that is full.
void torchtpu_watch(int64_t is_full);
int64_t* torchtpu_backlog(void);
// It takes the process's exit status, and returns the one to leave with at once, or else -1.
int torchtpu_stop(int status);

// The shim's functions. Each is explained where it is defined.
void torchtpu_alias_device(const char* name);
void torchtpu_attach(__typeof__(torchtpu_exchange)* exchange, __typeof__(torchtpu_watch)* watch,
                     __typeof__(torchtpu_backlog)* backlog);
void torchtpu_count_reports(int change);
int torchtpu_current_device(void);
void torchtpu_fail_trace(const char* reason);
int torchtpu_is_capturing(void);
int torchtpu_is_own_rank(int index);
void torchtpu_mark_started(int devices);
int torchtpu_offered_trace(void);
void torchtpu_register_device(int most_devices);
void torchtpu_register_rules(const char* rule_names);
void torchtpu_seed_all(uint64_t seed);
void torchtpu_set_device(int device);
void torchtpu_set_rank(int rank);
void torchtpu_skip_large_cpu_work(void);
char* torchtpu_store(const char* key, char** value, int64_t* size);
void torchtpu_stop_at_exit(__typeof__(torchtpu_stop)* stop, void* after_python);
int torchtpu_swap_trace(int trace);
int torchtpu_thread(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
}  // namespace torchtpu
#endif

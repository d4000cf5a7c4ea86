// Package abi holds abi.h, which declares what the shim and the core say to each other, and gives Go
// its constants. The header explains them.
package abi

// // cgo compiles its probes in the temporary directory, where a quoted name would be sought first.
// #include <abi.h>
import "C"

import _ "embed"

// Header is the text that this core was built from. The shim must be built from the same.
//
//go:embed abi.h
var Header string

// OffsetPerKey is what a random key adds to its generator's offset.
const OffsetPerKey = C.TT_OFFSET_PER_KEY

// The verbs of requests.
const (
	Define        = C.TT_DEFINE
	Call          = C.TT_CALL
	Allocate      = C.TT_ALLOCATE
	Resize        = C.TT_RESIZE
	Upload        = C.TT_UPLOAD
	Download      = C.TT_DOWNLOAD
	AwaitDownload = C.TT_AWAIT_DOWNLOAD
	Synchronize   = C.TT_SYNCHRONIZE
	BeginTrace    = C.TT_BEGIN_TRACE
	EndTrace      = C.TT_END_TRACE
	AbandonTrace  = C.TT_ABANDON_TRACE
	FallBack      = C.TT_FALL_BACK
	EndFallBack   = C.TT_END_FALL_BACK
	DrawKey       = C.TT_DRAW_KEY
	MemoryStats   = C.TT_MEMORY_STATS
	Event         = C.TT_EVENT
	Join          = C.TT_JOIN
	Leave         = C.TT_LEAVE
	Collect       = C.TT_COLLECT
	Post          = C.TT_POST
	NoteRoles     = C.TT_NOTE_ROLES
	Step          = C.TT_STEP
	FindVoid      = C.TT_FIND_VOID
	Graph         = C.TT_GRAPH
	Share         = C.TT_SHARE
	Unshare       = C.TT_UNSHARE
	HandOver      = C.TT_HAND_OVER
)

// The actions on a step.
const (
	BeginStep        = C.TT_BEGIN_STEP
	PauseStep        = C.TT_PAUSE_STEP
	EndStep          = C.TT_END_STEP
	EndOptimizerStep = C.TT_END_OPTIMIZER_STEP
	AbandonStep      = C.TT_ABANDON_STEP
)

// The actions on a graph.
const (
	BeginGraph   = C.TT_BEGIN_GRAPH
	EndGraph     = C.TT_END_GRAPH
	RequireGraph = C.TT_REQUIRE_GRAPH
	ReplayGraph  = C.TT_REPLAY_GRAPH
	DumpGraph    = C.TT_DUMP_GRAPH
	DropGraph    = C.TT_DROP_GRAPH
)

// The actions on an event.
const (
	RecordEvent = C.TT_RECORD_EVENT
	QueryEvent  = C.TT_QUERY_EVENT
	AwaitEvent  = C.TT_AWAIT_EVENT
	TimeEvent   = C.TT_TIME_EVENT
	DropEvent   = C.TT_DROP_EVENT
)

// The statuses of replies.
const (
	Done           = C.TT_DONE
	Failed         = C.TT_FAILED
	NeedsResize    = C.TT_NEEDS_RESIZE
	NeedsProbe     = C.TT_NEEDS_PROBE
	NeedsTrace     = C.TT_NEEDS_TRACE
	NeedsComposite = C.TT_NEEDS_COMPOSITE
	NeedsCPU       = C.TT_NEEDS_CPU
	Rejected       = C.TT_REJECTED
)

// The kinds of error.
const (
	RuntimeError     = C.TT_RUNTIME_ERROR
	IndexError       = C.TT_INDEX_ERROR
	ValueError       = C.TT_VALUE_ERROR
	NotImplemented   = C.TT_NOT_IMPLEMENTED
	OutOfMemory      = C.TT_OUT_OF_MEMORY
	LinAlgError      = C.TT_LINALG_ERROR
	DistributedError = C.TT_DISTRIBUTED_ERROR
	Interrupted      = C.TT_INTERRUPTED
)

// The tags of values.
const (
	None       = C.TT_NONE
	Bool       = C.TT_BOOL
	Int        = C.TT_INT
	Float      = C.TT_FLOAT
	Complex    = C.TT_COMPLEX
	String     = C.TT_STRING
	Ints       = C.TT_INTS
	List       = C.TT_LIST
	Tensor     = C.TT_TENSOR
	HostScalar = C.TT_HOST_SCALAR
	Foreign    = C.TT_FOREIGN
	Opaque     = C.TT_OPAQUE
	Argument   = C.TT_ARGUMENT
)

// The words of a view record.
const (
	ViewDType       = C.TT_VIEW_DTYPE
	ViewElementSize = C.TT_VIEW_ELEMENT_SIZE
	ViewConj        = C.TT_VIEW_CONJ
	ViewNeg         = C.TT_VIEW_NEG
	ViewWords       = C.TT_VIEW_WORDS
)

// The words of a result record.
const (
	ResultStorage = C.TT_RESULT_STORAGE
	ResultBytes   = C.TT_RESULT_BYTES
	ResultDType   = C.TT_RESULT_DTYPE
	ResultWords   = C.TT_RESULT_WORDS
)

// The words of a memory record.
const (
	MemoryAllocated     = C.TT_MEMORY_ALLOCATED
	MemoryPeakAllocated = C.TT_MEMORY_PEAK_ALLOCATED
	MemoryReserved      = C.TT_MEMORY_RESERVED
	MemoryPeakReserved  = C.TT_MEMORY_PEAK_RESERVED
	MemoryLimit         = C.TT_MEMORY_LIMIT
	MemoryWords         = C.TT_MEMORY_WORDS
)

// The words of a place.
const (
	PlaceStorage     = C.TT_PLACE_STORAGE
	PlaceOffset      = C.TT_PLACE_OFFSET
	PlaceOfParameter = C.TT_PLACE_OF_PARAMETER
	PlaceWords       = C.TT_PLACE_WORDS
)

// The words of a prediction.
const (
	PredictionID        = C.TT_PREDICTION_ID
	PredictionEpoch     = C.TT_PREDICTION_EPOCH
	PredictionPrecision = C.TT_PREDICTION_PRECISION
	PredictionStorages  = C.TT_PREDICTION_STORAGES
	PredictionBytes     = C.TT_PREDICTION_BYTES
	PredictionKeys      = C.TT_PREDICTION_KEYS
	PredictionWords     = C.TT_PREDICTION_WORDS
)

// The words of the backlog's record, and its limits.
const (
	BacklogLock            = C.TT_BACKLOG_LOCK
	BacklogLength          = C.TT_BACKLOG_LENGTH
	BacklogAdded           = C.TT_BACKLOG_ADDED
	BacklogIsWatched       = C.TT_BACKLOG_IS_WATCHED
	BacklogLargeBytes      = C.TT_BACKLOG_LARGE_BYTES
	BacklogThread          = C.TT_BACKLOG_THREAD
	BacklogDevice          = C.TT_BACKLOG_DEVICE
	BacklogInBackward      = C.TT_BACKLOG_IN_BACKWARD
	BacklogIsDeterministic = C.TT_BACKLOG_IS_DETERMINISTIC
	BacklogPrecision       = C.TT_BACKLOG_PRECISION
	BacklogEpoch           = C.TT_BACKLOG_EPOCH
	BacklogSpareBytes      = C.TT_BACKLOG_SPARE_BYTES
	BacklogWords           = C.TT_BACKLOG_WORDS
	MostEntryWords         = C.TT_MOST_ENTRY_WORDS
	LastOwnHandle          = C.TT_LAST_OWN_HANDLE
)

// The kinds of entry in the backlog.
const (
	Freed     = C.TT_FREED
	MadeAt    = C.TT_MADE_AT
	Allocated = C.TT_ALLOCATED
	Predicted = C.TT_PREDICTED
)

// The words of a join record.
const (
	JoinRank      = C.TT_JOIN_RANK
	JoinTimeoutMS = C.TT_JOIN_TIMEOUT_MS
	JoinIsLate    = C.TT_JOIN_IS_LATE
	JoinWords     = C.TT_JOIN_WORDS
)

// The words of a collect record.
const (
	CollectGroup     = C.TT_COLLECT_GROUP
	CollectFunction  = C.TT_COLLECT_FUNCTION
	CollectReduction = C.TT_COLLECT_REDUCTION
	CollectPeer      = C.TT_COLLECT_PEER
	CollectWidth     = C.TT_COLLECT_WIDTH
	CollectWords     = C.TT_COLLECT_WORDS
)

// The words of a post record.
const (
	PostGroup   = C.TT_POST_GROUP
	PostAction  = C.TT_POST_ACTION
	PostPeer    = C.TT_POST_PEER
	PostMessage = C.TT_POST_MESSAGE
	PostWords   = C.TT_POST_WORDS
)

// The actions of a post.
const (
	AddSend      = C.TT_ADD_SEND
	AddReceive   = C.TT_ADD_RECEIVE
	AwaitReceive = C.TT_AWAIT_RECEIVE
	BeginBatch   = C.TT_BEGIN_BATCH
	EndBatch     = C.TT_END_BATCH
)

// The functions of torch.distributed.
const (
	DistAllGather     = C.TT_DIST_ALL_GATHER
	DistAllReduce     = C.TT_DIST_ALL_REDUCE
	DistAllToAll      = C.TT_DIST_ALL_TO_ALL
	DistBarrier       = C.TT_DIST_BARRIER
	DistBroadcast     = C.TT_DIST_BROADCAST
	DistGather        = C.TT_DIST_GATHER
	DistRecv          = C.TT_DIST_RECV
	DistReduce        = C.TT_DIST_REDUCE
	DistReduceScatter = C.TT_DIST_REDUCE_SCATTER
	DistScatter       = C.TT_DIST_SCATTER
	DistSend          = C.TT_DIST_SEND
)

// The reductions.
const (
	Sum     = C.TT_SUM
	Average = C.TT_AVERAGE
	Product = C.TT_PRODUCT
	Min     = C.TT_MIN
	Max     = C.TT_MAX
	And     = C.TT_AND
	Or      = C.TT_OR
	Xor     = C.TT_XOR
)

// The ways in which ranks exchange host memory.
const (
	AllReduce     = C.TT_ALL_REDUCE
	AllGather     = C.TT_ALL_GATHER
	ReduceScatter = C.TT_REDUCE_SCATTER
	AllToAll      = C.TT_ALL_TO_ALL
	Broadcast     = C.TT_BROADCAST
	Send          = C.TT_SEND
	Receive       = C.TT_RECEIVE
	Compare       = C.TT_COMPARE
	RaiseFlag     = C.TT_RAISE_FLAG
	CheckFlag     = C.TT_CHECK_FLAG
)

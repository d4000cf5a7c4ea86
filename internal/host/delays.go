package host

import (
	"fmt"
	"io"
	"os"
	"time"
)

// Tests change these.
var (
	patience           = time.Minute
	notices  io.Writer = os.Stderr
)

// explainingDelay runs a step of the start that may hang, and says what it is waiting for if that takes long.
func explainingDelay(cause string, step func()) {
	defer time.AfterFunc(patience, func() { fmt.Fprintf(notices, "torchtpu: after a minute, %s\n", cause) }).Stop()
	step()
}

// startingCause says what libtpu may be waiting for while it makes a client.
func (h Host) startingCause() string {
	if h.World.Size < 2 {
		return "libtpu has not started chip " + os.Getenv("TPU_VISIBLE_CHIPS") + ". Another process may hold it: run `torchtpu doctor`."
	}
	return fmt.Sprintf("libtpu on rank %d still waits for the slice %s to form among %s. Check that each of those ranks has started, and that "+
		"its port can be reached.", h.World.Rank, os.Getenv("TPU_PROCESS_BOUNDS"), os.Getenv("TPU_PROCESS_ADDRESSES"))
}

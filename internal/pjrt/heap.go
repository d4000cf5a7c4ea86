package pjrt

// #include <malloc.h>
import "C"

// TrimHeap gives the C heap's free pages back to the system. A compile frees hundreds of megabytes, but
// into the arenas of the compiler's threads, where no tensor would ever use them.
func TrimHeap() { C.malloc_trim(0) }

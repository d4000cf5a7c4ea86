// Package fault owns the errors that reach users, and the Python exception that each becomes.
package fault

import (
	"errors"
	"fmt"

	"torchtpu-go/internal/abi"
)

// Kind selects the Python exception type.
type Kind int

const (
	Runtime        Kind = abi.RuntimeError
	Index          Kind = abi.IndexError
	Value          Kind = abi.ValueError
	NotImplemented Kind = abi.NotImplemented
	OutOfMemory    Kind = abi.OutOfMemory
	LinAlg         Kind = abi.LinAlgError
	Distributed    Kind = abi.DistributedError
	// Interrupted means that a signal handler raised during a wait. The host holds that exception.
	Interrupted Kind = abi.Interrupted
)

// Error is an error with a Python exception type.
type Error struct {
	Kind    Kind
	Message string
}

func (e *Error) Error() string { return e.Message }

// New formats an Error.
func New(kind Kind, format string, args ...any) *Error {
	return &Error{kind, fmt.Sprintf(format, args...)}
}

// Stale is the error of TORCH_TPU_VERIFY, for a cached thing that differs from one built anew.
func Stale(format string, args ...any) *Error {
	return New(Runtime, "internal error in torchtpu, please report it: TORCH_TPU_VERIFY found that the cached %s is not what this call needs",
		fmt.Sprintf(format, args...))
}

// KindOf returns the kind of the first Error in err's chain, or else Runtime.
func KindOf(err error) Kind {
	var known *Error
	if errors.As(err, &known) {
		return known.Kind
	}
	return Runtime
}

// Recover, when deferred, turns a panic into *err, so that none reaches the host process.
func Recover(err *error) {
	switch cause := recover().(type) {
	case nil:
	case *Error:
		*err = cause
	default:
		*err = New(Runtime, "internal error in torchtpu, please report it: %v", cause)
	}
}

// Catch runs a function, and returns its panic as an error.
func Catch(run func()) (err error) {
	defer Recover(&err)
	run()
	return nil
}

// See ends a message with the section of the manual's page of errors that explains it.
func See(section string) string { return " See errors.md#" + section + " in torchtpu's manual." }

package collective

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"math/bits"
	"slices"
	"time"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Ranks must not enter different collectives: devices would hang, and Gloo would abort. So a rank enters one only if it
// is the predicted one, or if all have compared theirs. If one rank then differs, it waits to compare while the others
// wait in the predicted collective. Each side learns of the other through flags, at which it looks only once it has
// waited for long.

const (
	firstLook, longestBetweenLooks = 250 * time.Millisecond, 2 * time.Second
	// Any rank that waits gives up when one of these flags is raised.
	differsFlag, failedFlag = "differs", "failed"
)

var (
	errMismatch = errors.New("another rank is in a different collective, or passed another shape or dtype. " +
		"Every rank must make the same calls in the same order, and run the same ops within spmd_safe")
	errPeerFailed = errors.New("another rank could not compute its input")
)

// tokenOf is zero for no key, and else positive.
func tokenOf(key []byte) int64 {
	if key == nil {
		return 0
	}
	hash := fnv.New64a()
	hash.Write(key)
	return int64(hash.Sum64()>>2) + 1
}

func encoded(tokens ...int64) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, tokens)
	return data
}

func (e *exchange) Meet(offer kernel.Offer) (m kernel.Meeting, err error) {
	m.Await = func(wait func() error) (bool, error) { return e.watch(wait, nil) }
	switch failure := e.note(nil); {
	case e.IsAlone:
		m.Joins = true
		return m, nil
	case failure != nil:
		return m, e.Failed(failure)
	case e.isBetweenTwo():
		return m, e.Failed(e.meetPeer(offer.Key))
	case offer.Key == nil:
		e.raise(failedFlag)
		_ = e.Failed(errors.New("this rank could not compute its input"))
		return m, nil
	}
	h, token := &e.history, tokenOf(offer.Key)
	comparing := fmt.Sprint("compares ", h.count)
	// Ranks on devices do compare ever more seldom, or they would never learn that they now offer to join what they once ran apart.
	if h.predicts(token) && (e.IsOnHost || bits.OnesCount(uint(h.count)) > 1) {
		h.add(agreed{token: token})
		m.Await = func(wait func() error) (bool, error) {
			return e.watch(wait, func() {
				if e.isRaised(comparing) {
					e.raise(differsFlag)
				}
			})
		}
		return m, nil
	}
	e.Comparisons.Add(1)
	// The maxima of a token and of its negation give the largest and the smallest.
	joined := tokenOf(offer.Joined)
	seen := encoded(token, -token, joined, -joined)
	if _, err := e.watch(func() error { return e.Failed(e.transfer(Compare, 0, hlo.Int64, seen, seen)) }, func() { e.raise(comparing) }); err != nil {
		return m, err
	}
	if !slices.Equal(seen[:16], encoded(token, -token)) {
		return m, e.Failed(errMismatch)
	}
	m.Joins = joined != 0 && slices.Equal(seen[16:], encoded(joined, -joined))
	h.add(agreed{token, binary.LittleEndian.Uint64(seen[16:]) != 0})
	return m, nil
}

// meetPeer compares the keys of a send and its recv. A send on the host does not wait for the answer.
func (e *exchange) meetPeer(key []byte) (err error) {
	own := encoded(tokenOf(key))
	seen := slices.Clone(own)
	switch {
	case e.primitive == Send && e.IsOnHost:
		e.sendLater(own)
	case e.primitive == Send:
		if err = e.transfer(Send, e.argument, hlo.Uint8, own, nil); err == nil {
			err = e.transfer(Receive, e.argument, hlo.Uint8, nil, seen)
		}
	default:
		if err = e.transfer(Receive, e.argument, hlo.Uint8, nil, seen); err == nil && !e.IsOnHost {
			err = e.transfer(Send, e.argument, hlo.Uint8, own, nil)
		}
	}
	switch {
	case err != nil || key == nil:
	case binary.LittleEndian.Uint64(seen) == 0:
		err = errPeerFailed
	case !slices.Equal(seen, own):
		err = errMismatch
	}
	return err
}

// watch waits for other ranks. If that takes long, it calls look from time to time, and then heeds the flags.
func (e *exchange) watch(wait func() error, look func()) (isAbandoned bool, err error) {
	if e.IsAlone {
		return false, wait()
	}
	ended, alarm := make(chan error, 1), make(chan error, 1)
	e.spawn(func() { ended <- wait() })
	pause, deadline := firstLook, time.Now().Add(e.timeout)
	timer := time.NewTimer(pause)
	defer timer.Stop()
	for {
		select {
		case err := <-ended:
			return false, err
		case <-timer.C:
			// The flags are kept by a process that may be gone, so nothing waits for them.
			e.spawn(func() { alarm <- e.alarm(look) })
		case err := <-alarm:
			// Gloo keeps to the timeout by itself, and devices do not.
			if err == nil && !e.IsOnHost && time.Now().After(deadline) {
				err = fmt.Errorf("a rank has died, or did not reach it within %v", e.timeout)
			}
			if err != nil {
				return true, e.Failed(err)
			}
			pause = min(2*pause, longestBetweenLooks)
			timer.Reset(pause)
		}
	}
}

func (e *exchange) alarm(look func()) error {
	if look != nil {
		look()
	}
	switch {
	case e.isBetweenTwo():
	case e.isRaised(differsFlag):
		return errMismatch
	case e.isRaised(failedFlag):
		return errPeerFailed
	}
	return nil
}

// If the flags cannot be reached, a wait ends with its timeout instead.
func (g *Group) raise(flag string) { _ = g.peers.Exchange(RaiseFlag, 0, hlo.Uint8, []byte(flag), nil) }

func (g *Group) isRaised(flag string) bool {
	answer := []byte{0}
	return g.peers.Exchange(CheckFlag, 0, hlo.Uint8, []byte(flag), answer) == nil && answer[0] != 0
}

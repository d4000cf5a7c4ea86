package collective

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"torchtpu-go/internal/backendtest"
	"torchtpu-go/internal/hlo"
)

const ranks = 3

// mailboxes holds the messages from each rank to each rank.
type mailboxes [ranks][ranks]chan []byte

// fakePeers joins ranks that are goroutines of this process.
type fakePeers struct {
	rank int
	// Comparisons go by mail of their own.
	mail, comparisons *mailboxes
	flags             *sync.Map
}

func (p fakePeers) receive(from int) ([]byte, error) {
	select {
	case data := <-p.mail[from][p.rank]:
		return data, nil
	case <-time.After(30 * time.Second):
		return nil, errors.New("timed out")
	}
}

// Exchange gives every rank all the inputs of a collective, from which each takes its own output.
func (p fakePeers) Exchange(primitive Primitive, argument int, dtype hlo.DType, input, output []byte) (err error) {
	switch primitive {
	case Compare:
		return fakePeers{rank: p.rank, mail: p.comparisons}.Exchange(AllReduce, int(Max), dtype, input, output)
	case RaiseFlag:
		p.flags.Store(string(input), true)
		return nil
	case CheckFlag:
		if _, isRaised := p.flags.Load(string(input)); isRaised {
			output[0] = 1
		}
		return nil
	case Send:
		p.mail[p.rank][argument] <- slices.Clone(input)
		return nil
	case Receive:
		data, err := p.receive(argument)
		copy(output, data)
		return err
	}
	for to := range ranks {
		p.mail[p.rank][to] <- slices.Clone(input)
	}
	chunks := make([][]byte, ranks)
	for from := range ranks {
		chunks[from], err = p.receive(from)
		if err != nil {
			return err
		}
		if size := len(input) / ranks; primitive == ReduceScatter || primitive == AllToAll {
			chunks[from] = chunks[from][p.rank*size:][:size]
		}
	}
	switch reduction := Reduction(argument); {
	case primitive == Broadcast:
		copy(output, chunks[argument])
	case primitive == AllGather || primitive == AllToAll:
		copy(output, slices.Concat(chunks...))
	case dtype == hlo.Float32 && reduction == Sum:
		return reduce(chunks, output, dtype, func(x, y float32) float32 { return x + y })
	case dtype == hlo.Int64 && reduction == Max:
		return reduce(chunks, output, dtype, func(x, y int64) int64 { return max(x, y) })
	default:
		return fmt.Errorf("the fake has no %v of %v", reduction, dtype)
	}
	return nil
}

func reduce[T any](chunks [][]byte, output []byte, dtype hlo.DType, combine func(x, y T) T) error {
	total, terms := make([]T, len(output)/dtype.Size()), make([]T, len(output)/dtype.Size())
	for from, chunk := range chunks {
		if _, err := binary.Decode(chunk, binary.LittleEndian, terms); err != nil {
			return err
		}
		for i, term := range terms {
			if from > 0 {
				term = combine(total[i], term)
			}
			total[i] = term
		}
	}
	_, err := binary.Encode(output, binary.LittleEndian, total)
	return err
}

// onEachRank runs a step on all ranks at once, and returns the error of each.
func onEachRank(step func(rank int) error) []error {
	errs := make([]error, ranks)
	var running sync.WaitGroup
	for rank := range ranks {
		running.Add(1)
		go func() {
			defer running.Done()
			errs[rank] = step(rank)
		}()
	}
	running.Wait()
	return errs
}

// join returns each rank's view of a new group, in which the ranks have the given devices.
func join(devices [ranks]int, spansProcesses bool) ([]*Group, error) {
	var mail, comparisons mailboxes
	var flags sync.Map
	for from := range ranks {
		for to := range ranks {
			mail[from][to], comparisons[from][to] = make(chan []byte, 64), make(chan []byte, 64)
		}
	}
	groups := make([]*Group, ranks)
	errs := onEachRank(func(rank int) (err error) {
		groups[rank], err = Join(fakePeers{rank, &mail, &comparisons, &flags}, rank, ranks, devices[rank], spansProcesses, time.Minute)
		return err
	})
	return groups, errors.Join(errs...)
}

// onHost returns a group whose ranks share a device, so that their data goes through the peers.
func onHost(t *testing.T) []*Group {
	groups, err := join([ranks]int{}, false)
	backendtest.Must(t, err)
	return groups
}

// onDevices returns a group whose ranks have the devices 7, 5 and 6.
func onDevices(t *testing.T) []*Group {
	groups, err := join([ranks]int{7, 5, 6}, true)
	backendtest.Must(t, err)
	return groups
}

// deadPeers stands for ranks that have gone. It counts the attempts to reach them.
type deadPeers struct{ attempts int }

func (p *deadPeers) Exchange(Primitive, int, hlo.DType, []byte, []byte) error {
	p.attempts++
	return errors.New("connection closed")
}

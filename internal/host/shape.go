package host

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"torchtpu-go/internal/tpus"
)

const topologyVariable = "TORCH_TPU_TOPOLOGY"

// A slice of three dimensions with more chips than this comes in several shapes.
const mostChipsOfOneShape = 64

func (h Host) wiring() tpus.Wiring { return tpus.WiringOf(cmp.Or(h.TPUs...)) }

// topology returns libtpu's bounds for a job, such as "2,2,1". A job on one host may use only some of its chips.
func (h Host) topology(ranks int, isOnOneHost bool) (string, error) {
	if named := h.setting(topologyVariable); named != "" {
		return strings.NewReplacer("x", ",", " ", "").Replace(strings.ToLower(named)), nil
	}
	shapes := [][]int{numbersIn(h.told("TOPOLOGY")), scaled(numbersIn(h.told("HOST_BOUNDS")), numbersIn(h.told("CHIPS_PER_HOST_BOUNDS")))}
	if isOnOneHost {
		shapes = append(shapes, h.wiring().ShapesInHost()...)
	} else if g := tpus.WithPCIID(cmp.Or(h.TPUs...)); g != nil {
		for _, s := range g.Slices() {
			if len(s.Shape) == 2 || s.Chips() <= mostChipsOfOneShape {
				shapes = append(shapes, s.Shape)
			}
		}
	}
	for _, shape := range shapes {
		if bounds, fits := h.wiring().Bounds(shape, ranks); fits {
			return tpus.Joined(bounds, ","), nil
		}
	}
	return "", fmt.Errorf("neither the platform nor this kind of TPU gives a shape for %d devices: start one rank for each device of the slice, "+
		"or set %s, such as to 2,2,1", ranks, topologyVariable)
}

// told returns what the platform says of the slice. GKE sets variables, and GCE has lines such as TOPOLOGY: '4x4' in its metadata.
func (h Host) told(name string) string {
	if line := regexp.MustCompile(`(?m)^` + name + `: '?([^'\n]*)`).FindStringSubmatch(h.World.Metadata); line != nil {
		return cmp.Or(h.setting("TPU_"+name), line[1])
	}
	return h.setting("TPU_" + name)
}

var number = regexp.MustCompile(`\d+`)

// numbersIn reads a shape such as "4x4" or "2,2,1".
func numbersIn(text string) (numbers []int) {
	for _, digits := range number.FindAllString(text, -1) {
		n, _ := strconv.Atoi(digits)
		numbers = append(numbers, n)
	}
	return numbers
}

func scaled(hosts, chips []int) (shape []int) {
	for d := range min(len(hosts), len(chips)) {
		shape = append(shape, hosts[d]*chips[d])
	}
	return shape
}

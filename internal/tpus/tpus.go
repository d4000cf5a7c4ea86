// Package tpus knows the generations of TPU, their names, and the shapes in which they are rented.
package tpus

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
)

const mebibyte = 1 << 20

// Generation is one kind of chip.
type Generation struct {
	// Name is libtpu's, and aliases are the others that people type.
	Name    string
	aliases []string
	pciID   string
	// Kind is the name that PJRT and JAX have for one of its devices.
	Kind string
	// Cores is what the number in a name such as v5p-8 counts for each chip.
	Cores int
	// Devices is the number of processes that share a chip, each with memory of its own.
	Devices int
	// Memory is what a program may use of one device's HBM.
	Memory int
	Speeds
	shapes [][]int
}

var (
	flat   = [][]int{{1, 1}, {2, 2}, {2, 4}, {4, 4}, {4, 8}, {8, 8}, {8, 16}, {16, 16}}
	cuboid = [][]int{
		{1, 1, 1}, {2, 2, 1}, {2, 2, 2}, {2, 2, 4}, {2, 4, 4}, {4, 4, 4}, {4, 4, 8}, {4, 8, 8},
		{8, 8, 8}, {8, 8, 16}, {8, 16, 16}, {16, 16, 16},
	}
)

// Generations is in the order of memory. That is the limit which libtpu's compiler names when a program exceeds it.
var Generations = []*Generation{
	{"v5e", []string{"v5litepod", "v5lite"}, "0x0063", "TPU v5 lite", 1, 1, 16_128 * mebibyte, v5eSpeeds, flat},
	{"v4", nil, "0x005e", "TPU v4", 2, 1, 31_488 * mebibyte, v4Speeds, cuboid},
	{"v6e", []string{"trillium"}, "0x006f", "TPU v6 lite", 1, 1, 31_989 * mebibyte, v6eSpeeds, flat},
	{"tpu7x", []string{"v7x", "v7", "ironwood"}, "0x0076", "TPU7x", 2, 2, 97_024 * mebibyte, tpu7xSpeeds, cuboid},
	{"v5p", nil, "0x0062", "TPU v5", 2, 1, 98_037 * mebibyte, v5pSpeeds, cuboid},
	// No compiler's message about these two is known. Their memory is JAX's figure, less what tpu7x keeps back.
	{"tpu8i", []string{"v8i", "8i"}, "0x0083", "TPU8i", 2, 2, 146_100 * mebibyte, tpu8iSpeeds, cuboid},
	{"tpu8t", []string{"v8t", "8t"}, "0x007c", "TPU8t", 1, 1, 219_000 * mebibyte, tpu8tSpeeds, cuboid},
}

// Usual is the generation that programs are built for where none is named.
var Usual = WithPCIID("0x006f")

// WithPCIID returns the generation of a chip on the bus, or nil.
func WithPCIID(id string) *Generation {
	return find(func(g *Generation) bool { return g.pciID == id })
}

func find(matches func(*Generation) bool) *Generation {
	if i := slices.IndexFunc(Generations, matches); i >= 0 {
		return Generations[i]
	}
	return nil
}

// Slice is some chips of one generation that are wired together.
type Slice struct {
	*Generation
	Shape []int
}

// Slices returns the generation's usual slices, smallest first.
func (g *Generation) Slices() (all []Slice) {
	for _, shape := range g.shapes {
		all = append(all, Slice{g, shape})
	}
	return all
}

// Rented returns those of the usual slices that can be rented. The least of a chip with two cores is a host of four.
func (g *Generation) Rented() []Slice { return g.Slices()[g.Cores-1:] }

func (s Slice) Chips() int { return product(s.Shape) }

// Ranks returns the number of processes in a job that uses all of the slice.
func (s Slice) Ranks() int { return s.Chips() * s.Devices }

// String returns Cloud TPU's name, such as "v5p-8".
func (s Slice) String() string { return fmt.Sprintf("%s-%d", s.Name, s.Chips()*s.Cores) }

// Topology returns libtpu's name, such as "v5p:2x2x1".
func (s Slice) Topology() string { return s.Name + ":" + Joined(s.Shape, "x") }

// TopologyOptions returns what libtpu must be told beside a topology's name, to describe the chips as they are rented.
// It would otherwise take the two cores of a v4 chip for two devices, each with half of the memory.
func TopologyOptions(topology string) map[string]any {
	if strings.HasPrefix(topology, "v4:") {
		return map[string]any{"chip_config_name": "megacore"}
	}
	return nil
}

// Joined writes numbers with a separator.
func Joined(numbers []int, separator string) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", separator)
}

var namePattern = regexp.MustCompile(`^(?:tpu[ _-]?(v))?(\w+)(?:-(\d+)|:([1-9]\d{0,2}(?:x[1-9]\d{0,2})+))$`)

// Parse reads a name such as "V5LITEPOD-4" or a topology such as "v6e:2x4".
func Parse(name string) (Slice, error) {
	typed := strings.ToLower(strings.TrimSpace(name))
	if parts := namePattern.FindStringSubmatch(typed); parts != nil {
		kind := parts[1] + parts[2]
		if g := find(func(g *Generation) bool { return g.Name == kind || slices.Contains(g.aliases, kind) }); g != nil {
			for _, s := range g.Slices() {
				if s.String() == g.Name+"-"+parts[3] {
					return s, nil
				}
			}
			if sides := strings.Split(parts[4], "x"); len(sides) == len(g.shapes[0]) {
				s := Slice{Generation: g}
				for _, side := range sides {
					length, _ := strconv.Atoi(side)
					s.Shape = append(s.Shape, length)
				}
				return s, nil
			}
			typed = g.Name + typed[strings.LastIndexAny(typed, "-:"):]
		}
	}
	return Slice{}, fmt.Errorf("there is no TPU called %q: the nearest names are %s", name, strings.Join(nearest(typed), ", "))
}

// GenerationOf reads the name of a generation, such as "v6e", or any name that Parse reads.
func GenerationOf(name string) (*Generation, error) {
	for _, chip := range []string{":1x1", ":1x1x1"} {
		if s, err := Parse(strings.TrimSpace(name) + chip); err == nil {
			return s.Generation, nil
		}
	}
	s, err := Parse(name)
	return s.Generation, err
}

func nearest(typed string) (names []string) {
	for _, g := range Generations {
		for _, s := range g.Slices() {
			names = append(names, s.String())
			if strings.Contains(typed, ":") {
				names[len(names)-1] = s.Topology()
			}
		}
	}
	slices.SortStableFunc(names, func(a, b string) int {
		return cmp.Compare(levenshtein.ComputeDistance(typed, a), levenshtein.ComputeDistance(typed, b))
	})
	return names[:4]
}

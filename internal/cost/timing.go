package cost

import (
	"math"
	"regexp"
	"slices"
	"strconv"
)

const (
	// These are the parts of the nominal speeds that large matmuls, copies and all-gathers reach in Google's benchmarks.
	matmulEfficiency, bandwidthEfficiency, linkEfficiency = 0.9, 0.85, 0.85
	// The compiler gives even the least of runs about this many cycles. We take half for one that stays on the chip.
	cyclesToStart = 2000
	// Splash masks a score, finds a maximum, subtracts, exponentiates, sums and converts.
	opsForScore = 10
	// We have found no figure for the time that each slice of a gather or a scatter takes. These are guesses.
	cyclesToGather, cyclesToScatter = 10, 40
)

// work is the time and the arithmetic of one pass through a block.
type work struct {
	seconds Seconds
	flops   float64
	shares  []Share
}

func (m model) workOf(s *schedule, known scalars) (w work) {
	for _, r := range s.runs {
		var seconds Seconds
		earlier := w.flops
		switch {
		case r.body != nil:
			trips, inside := 1, known
			if r.body.isLoop {
				trips, inside = known.trips(r.root)
			}
			body := m.workOf(r.body, inside)
			seconds, w.flops = seconds.Plus(body.seconds, float64(trips)), w.flops+float64(trips)*body.flops
		case kernelCost.MatchString(r.root.Text):
			var flops float64
			seconds, flops = m.kernelSeconds(s, r)
			w.flops += flops
		case exchanges[r.root.Name] != 0:
			seconds.Links = m.exchangeSeconds(r.root)
		default:
			compute, memory := m.vectorSeconds(r), m.traffic(s, r)/(m.Bandwidth*bandwidthEfficiency)
			if r.matmul != nil {
				shape := shapeOf(r.matmul)
				compute, w.flops = max(compute, m.matmulSeconds(r.matmul, shape)), w.flops+shape.flops()
			}
			// A scalar is computed beside the other work.
			start := 0.0
			if slices.ContainsFunc(r.ops, func(o *op) bool { return o.Results[0].Elements() > 1 }) {
				start = cyclesToStart / m.Hertz
			}
			if memory == 0 {
				start /= 2
			}
			if compute >= memory {
				seconds.Compute = start + compute
			} else {
				seconds.Memory = start + memory
			}
		}
		w.seconds, w.shares = w.seconds.Plus(seconds, 1), append(w.shares, Share{Origin: r.origin(), Seconds: seconds, FLOPs: w.flops - earlier})
	}
	w.seconds.Links = max(w.seconds.Links-s.hideCollectives(w.shares), 0)
	return w
}

// kernelCost matches the estimate that the author of a Pallas kernel may have given it. Its quotes are escaped.
var (
	kernelCost = regexp.MustCompile(`cost_estimate\\22: \{[^}]*\}`)
	// Our own calls of JAX's kernels also say how much of that is needed.
	neededFLOPs = regexp.MustCompile(`needed_flops = (\d+)`)
	kernelCount = regexp.MustCompile(`\\22(\w+)\\22: *(\d+)`)
)

func (m model) kernelSeconds(s *schedule, r *run) (_ Seconds, flops float64) {
	counts := map[string]float64{"bytes_accessed": m.traffic(s, r)}
	for _, parts := range kernelCount.FindAllStringSubmatch(kernelCost.FindString(r.root.Text), -1) {
		counts[parts[1]], _ = strconv.ParseFloat(parts[2], 64)
	}
	flops, start := counts["flops"], cyclesToStart/m.Hertz
	compute := max(flops/(m.FLOPs*matmulEfficiency), vectorOps["exponential"]*counts["transcendentals"]/float64(m.VectorLanes)/m.Hertz)
	if needed := neededFLOPs.FindStringSubmatch(r.root.Text); needed != nil {
		// Splash's matmuls wait for its softmax, and that for them.
		compute = flops/(m.FLOPs*matmulEfficiency) + opsForScore*counts["transcendentals"]/float64(m.VectorLanes)/m.Hertz
		flops, _ = strconv.ParseFloat(needed[1], 64)
	}
	if memory := counts["bytes_accessed"] / (m.Bandwidth * bandwidthEfficiency); memory > compute {
		return Seconds{Memory: start + memory}, flops
	}
	return Seconds{Compute: start + compute}, flops
}

// traffic returns the bytes that a run moves to and from HBM.
func (m model) traffic(s *schedule, r *run) float64 {
	// The terms are whole numbers, so that their order does not change the sum.
	bytes := 0
	var updated *value
	for _, v := range r.writes {
		if updated = s.overwritten(r, v); m.isOnChip(s, v) {
			continue
		}
		if updated != nil {
			bytes += 2 * m.bytes(updatesOf(r.root))
		} else {
			bytes += m.bytes(v)
		}
	}
	for v, part := range r.reads {
		if v != updated && !m.isOnChip(s, v) {
			bytes += int(part * float64(m.bytes(v)))
		}
	}
	return float64(bytes)
}

func updatesOf(o *op) *value {
	if o.Name == "scatter" {
		return o.Operands[len(o.Operands)-1]
	}
	return o.Operands[1]
}

// vectorOps gives the operations of the vector unit for each element, where that is not one.
var vectorOps = map[string]float64{
	"constant": 0, "broadcast_in_dim": 0, "slice": 0, "dynamic_slice": 0, "bitcast_convert": 0,
	"divide": 4, "remainder": 8, "sqrt": 4, "rsqrt": 4, "exponential": 4, "log": 4, "tanh": 4, "logistic": 8,
	"exponential_minus_one": 8, "log_plus_one": 8, "power": 16, "erf": 16, "erfc": 24, "erf_inv": 32, "sine": 32, "cosine": 32,
	"select_and_scatter": 16,
}

// vectorSeconds returns the time of a run's arithmetic outside the matrix unit.
func (m model) vectorSeconds(r *run) float64 {
	cycles, lanes := 0.0, float64(m.VectorLanes)
	for _, o := range r.ops {
		result := o.Results[0]
		each, isListed := vectorOps[o.Name]
		if !isListed {
			each = 1
		}
		elements := float64(result.Elements())
		switch o.Name {
		case "reduce":
			elements = float64(o.Operands[0].Elements() * len(o.Results))
		case "reduce_window":
			// The compiler turns a long window, such as that of a running sum, into a tree.
			each = min(float64(product(o.Ints("window_dimensions"))), 16)
		case "dynamic_update_slice":
			elements = float64(updatesOf(o).Elements())
		case "gather":
			cycles += cyclesToGather * elements / float64(max(product(o.Ints("slice_sizes")), 1))
		case "scatter":
			elements = float64(updatesOf(o).Elements())
			cycles += cyclesToScatter * elements / float64(max(product(pick(updatesOf(o).Dims, o.Ints("update_window_dims"))), 1))
		case "sort", "top_k", "fft":
			// A bitonic sort has about half the square of a logarithm in stages, each with a few operations.
			elements = float64(o.Operands[0].Elements() * len(o.Results))
			each = 2 * math.Pow(math.Log2(float64(sortedLength(o))+1), 2)
		case "cholesky", "triangular_solve":
			each = float64(result.Dims[len(result.Dims)-1])
		}
		_, planes := planesOf(result.Type)
		// An operation on 64 bits, or on complex numbers, is several on words.
		cycles += elements * each * float64(planes*planes) / lanes
	}
	return cycles / m.Hertz
}

func sortedLength(o *op) int {
	dims := o.Operands[0].Dims
	if named := pick(dims, o.Ints("dimension")); named != nil {
		return named[0]
	}
	return dims[len(dims)-1]
}

func product(sizes []int) int {
	count := 1
	for _, size := range sizes {
		count *= size
	}
	return count
}

func pick(sizes, dims []int) (picked []int) {
	for _, d := range dims {
		picked = append(picked, sizes[d])
	}
	return picked
}

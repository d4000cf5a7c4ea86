package tpu

import (
	"math"
	"slices"

	"torchtpu-go/internal/hlo"
)

// Splash visits the scores one tile at a time, and skips the tiles that a table marks as hidden. Within a tile it asks a
// function whether a key is visible, given one word for each query. We give it the query's first key and its end in that
// word, so causal, windowed and packed attention and all padding are one case, whose bounds may be data.

const (
	// Below this many scores for each head, XLA's own fusions are taken to do as well.
	leastSplashScores = 1 << 20
	// A word holds two bounds of this many bits, or only the end.
	boundBits = 16
	// A tile's keys are multiplied this many at a time. MaxText's defaults have the same.
	keysAtOnce = 512
	// One kernel can give all three gradients, but writes the query's once for each tile of keys. MaxText's recipe for
	// Llama 3 8B takes it with four of those.
	mostFusedTiles = 8
	// A hidden score counts as this.
	hiddenScore = -0.7 * math.MaxFloat32
)

// splashing is one attention in the form that the kernels take.
type splashing struct {
	Pallas
	precision hlo.Precision
	// These are [batch and heads, length, width], with whole tiles. The query has been scaled.
	query, key, value hlo.Value
	// bounds holds the word of each query, and isVisited says which tiles of [queries, keys] have a visible score.
	bounds, isVisited  hlo.Value
	hasFirst           bool
	queryTile, keyTile int
	// These count the scores of all heads that are visible, and that are in visited tiles, as far as is known before the launch.
	visible, visited float64
}

func (p Pallas) splash(in hlo.Instr, given []hlo.Value) []hlo.Value {
	if !p.takesAttention(in, given) {
		return nil
	}
	attributes, operands := in.Attributes(), in.ZeroPadded(given)
	s, rest := p.splashingOf(in, operands), operands[4:]
	if s.hasFirst {
		rest = rest[2:]
	}
	var results, exposed []hlo.Value
	if in.Name() == hlo.AttentionName {
		results = s.forward(in.Results())
		exposed = results[:1]
	} else {
		grad, output, logSums := rest[0], rest[1], rest[2]
		expected := grad.Convert(hlo.Float32).Mul(output.Convert(hlo.Float32)).Sum(3)
		if attributes.Bool("has_log_sums_gradient") {
			expected = expected.Sub(rest[3])
		}
		results = s.backward(in.Results(), operands[3], grad, logSums, expected)
		exposed = results
	}
	if !attributes.Bool("has_documents") {
		return results
	}
	// Splash hides scores and not values, so one document's infinity would reach the others as a NaN. The body keeps them apart.
	hasNaN := given[0].Builder().Zeros(hlo.Bool)
	for _, x := range exposed {
		hasNaN = hasNaN.Or(x.IsNaN().Any(x.AllDims()...))
	}
	return hlo.Rarely(hasNaN, results, func(isRunning hlo.Value) []hlo.Value {
		return in.Body(slices.Concat([]hlo.Value{isRunning.Select(given[0], 0)}, given[1:]), nil)
	})
}

func (p Pallas) takesAttention(in hlo.Instr, operands []hlo.Value) bool {
	const batch, heads, length = 0, 1, 2
	attributes, query, key, value := in.Attributes(), operands[0], operands[1], operands[2]
	isLong := min(query.Dim(length), key.Dim(length)) >= lanes && (query.Dim(length)*key.Dim(length) >= leastSplashScores || attributes.Bool("is_long"))
	switch {
	case attributes.Bool("has_bias") || attributes.Bool("has_dropout") || !isLong && !p.TakesAll:
	case !hasKernelDType(query) || !hasKernelDType(value) || key.DType() != query.DType() || value.DType() != query.DType():
	case query.Dim(batch) != key.Dim(batch) || !slices.Equal(key.Dims()[:3], value.Dims()[:3]):
	case attributes.Bool("has_bounds") && key.Dim(length) >= 1<<boundBits:
	// Padding among the heads would pair the queries with other keys.
	case in.TrueSize(operands, 0, heads).Exists() || in.TrueSize(operands, 1, heads).Exists():
	default:
		return p.largestTile(query, value) > 0
	}
	return false
}

// largestTile returns the side of the largest tile with which the backward kernel fits the chip's fast memory, or zero.
func (p Pallas) largestTile(query, value hlo.Value) int {
	width := roundedUp(max(query.Dim(3), value.Dim(3)), lanes)
	for tile := 2048; tile >= lanes; tile /= 2 {
		// It has seven operands and results and three sums in float32, all buffered twice, and five arrays of scores.
		if 2*tile*width*(7*query.DType().Size()+3*4)+5*tile*min(tile, keysAtOnce)*4 <= p.Chip.KernelMemory {
			return tile
		}
	}
	return 0
}

// tileFor returns the largest tile that adds less than half to a length.
func tileFor(length, largest int) int {
	for largest > lanes && 2*roundedUp(length, largest) >= 3*length {
		largest /= 2
	}
	return largest
}

func (p Pallas) splashingOf(in hlo.Instr, operands []hlo.Value) splashing {
	attributes, query, key, value, scale := in.Attributes(), operands[0], operands[1], operands[2], operands[3]
	queries, keys, largest := query.Dim(2), key.Dim(2), p.largestTile(query, value)
	s := splashing{
		Pallas: p, precision: in.Precision(), hasFirst: attributes.Bool("has_bounds"), queryTile: tileFor(queries, largest), keyTile: tileFor(keys, largest),
	}
	s.query = inTiles(query.Convert(hlo.Float32).Mul(scale).Convert(query.DType()), s.queryTile)
	s.key, s.value = inTiles(key, s.keyTile), inTiles(value, s.keyTile)

	lengthOf := func(operand int) hlo.Value {
		if size := in.TrueSize(operands, operand, 2); size.Exists() {
			return size
		}
		return query.Builder().Int(hlo.Int32, operands[operand].Dim(2))
	}
	rows := query.Builder().Iota(hlo.Int32, []int{s.query.Dim(1)}, 0)
	first, end := rows.Full(0), rows.Lt(lengthOf(0)).Select(lengthOf(1), 0)
	if attributes.Bool("is_causal") {
		end = end.Min(rows.Add(1))
	}
	if s.bounds = end; s.hasFirst {
		end = end.Min(operands[5].Resize(rows.Dims())).Max(0)
		first = operands[4].Resize(rows.Dims()).Max(0).Min(end)
		s.bounds = first.ShiftLeft(boundBits).Or(end)
	}
	seesAny := first.Lt(end)
	from, to := seesAny.Select(first, keys).Reshape(s.query.Dim(1)/s.queryTile, s.queryTile).Amin(1), seesAny.Select(end, 0).Reshape(s.query.Dim(1)/s.queryTile, s.queryTile).Amax(1)
	starts := query.Builder().Iota(hlo.Int32, []int{1, s.key.Dim(1) / s.keyTile}, 1).Mul(s.keyTile)
	s.isVisited = starts.Lt(to.Unsqueeze(1)).And(starts.Add(s.keyTile).Gt(from.Unsqueeze(1)))
	s.countScores(queries, keys, attributes.Bool("is_causal"))
	return s
}

// inTiles merges the batch with the heads, and pads the length to whole tiles.
func inTiles(x hlo.Value, tile int) hlo.Value {
	x = x.Resize(hlo.With(x.Dims(), 2, roundedUp(x.Dim(2), tile)))
	return x.Reshape(slices.Concat([]int{x.Dim(0) * x.Dim(1)}, x.Dims()[2:])...)
}

// fromTiles undoes that.
func fromTiles(x hlo.Value, t hlo.Type) hlo.Value {
	return x.Reshape(hlo.With(t.Dims, 2, x.Dim(1))...).Resize(t.Dims).Convert(t.DType)
}

func (s *splashing) countScores(queries, keys int, isCausal bool) {
	for row := range queries {
		seen := keys
		if isCausal {
			seen = min(keys, row+1)
		}
		if s.visible += float64(s.query.Dim(0) * seen); (row+1)%s.queryTile == 0 || row+1 == queries {
			s.visited += float64(s.query.Dim(0) * s.queryTile * roundedUp(seen, s.keyTile))
		}
	}
}

// run calls a kernel that steps along a dimension of the tiles. It does some matmuls with each tile, of which some are needed.
func (s splashing) run(c kernelCall, dim, matmuls, needed int) []hlo.Value {
	// A skipped step names a tile that a neighbouring one reads, so that nothing is fetched for it.
	index := s.isVisited.Builder().Iota(hlo.Int32, s.isVisited.Dims(), dim)
	lowest, highest := s.isVisited.Select(index, index.Dim(dim)-1).Amin(dim), s.isVisited.Select(index, 0).Amax(dim)
	fetched := index.Max(lowest.Unsqueeze(dim)).Min(highest.Unsqueeze(dim))
	c.arguments = slices.Concat([]hlo.Value{s.query, s.key, s.value, s.bounds, s.isVisited.Convert(hlo.Int32).Unsqueeze(0), fetched.Unsqueeze(0)}, c.arguments)
	c.options = map[string]any{
		"tile": []int{s.queryTile, s.keyTile, min(s.keyTile, keysAtOnce)}, "end_bits": map[bool]int{true: boundBits}[s.hasFirst], "hidden": hiddenScore,
	}
	width := (s.query.Dim(2) + s.value.Dim(2)) / 2
	c.precision, c.cost = s.precision, kernelCost{
		flops: s.visited * float64(matmuls) * s.matrixFLOPs(width, s.query.DType(), s.precision), neededFLOPs: s.visible * float64(2*needed*width), scores: s.visited,
	}
	return s.call(c)
}

func (s splashing) forward(wanted []hlo.Type) []hlo.Value {
	rows := s.query.Dims()[:2]
	results := s.run(kernelCall{
		function: "splash_forward",
		results:  []hlo.Type{{DType: s.query.DType(), Dims: hlo.With(s.query.Dims(), 2, s.value.Dim(2))}, {DType: hlo.Float32, Dims: rows}},
		spilled:  []hlo.Type{{DType: hlo.Float32, Dims: hlo.With(s.query.Dims(), 2, lanes)}},
	}, 1, 2, 2)
	output, logSums := fromTiles(results[0], wanted[0]), fromTiles(results[1], wanted[1])
	seesNone := logSums.Lt(hiddenScore / 2)
	return []hlo.Value{seesNone.Unsqueeze(3).Select(0, output), seesNone.Select(0, logSums), seesNone.Select(math.Inf(-1), logSums)}
}

// backward takes the forward pass's logSums, and for each query the mean of its weights' gradients.
func (s splashing) backward(wanted []hlo.Type, scale, grad, logSums, expected hlo.Value) []hlo.Value {
	saved := []hlo.Value{inTiles(logSums, s.queryTile), inTiles(grad.Convert(s.query.DType()), s.queryTile), inTiles(expected, s.queryTile)}
	types := hlo.TypesOf([]hlo.Value{s.query, s.key, s.value})
	var gradients []hlo.Value
	if tiles := s.isVisited.Dim(1); tiles <= mostFusedTiles {
		parts := hlo.Type{DType: s.query.DType(), Dims: slices.Concat([]int{tiles}, s.query.Dims())}
		gradients = s.run(kernelCall{function: "splash_backward", arguments: saved, results: types, spilled: []hlo.Type{parts}}, 0, 5, 4)
	} else {
		gradients = slices.Concat(
			s.run(kernelCall{function: "splash_to_query", arguments: saved, results: types[:1]}, 1, 3, 1),
			s.run(kernelCall{function: "splash_to_keys", arguments: saved, results: types[1:]}, 0, 4, 3),
		)
	}
	gradients[0] = gradients[0].Convert(hlo.Float32).Mul(scale)
	for i, t := range wanted {
		gradients[i] = fromTiles(gradients[i], t)
	}
	return gradients
}

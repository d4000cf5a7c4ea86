package cost

import (
	"regexp"
	"slices"
	"strings"
)

// matmulShape is some products of a matrix of rows by depth with one of depth by columns.
type matmulShape struct{ count, rows, depth, columns int }

func (s matmulShape) flops() float64 {
	return 2 * float64(s.count) * float64(s.rows) * float64(s.depth) * float64(s.columns)
}

// kernelLayout matches the order of the dimensions of a convolution's kernel, such as "o, i, 0, 1".
var kernelLayout = regexp.MustCompile(`\]x\[([^\]]*)\]->`)

func shapeOf(o *op) matmulShape {
	left, right, elements := o.Operands[0], o.Operands[1], o.Results[0].Elements()
	if left.Elements() == 0 || elements == 0 {
		return matmulShape{}
	}
	switch o.Name {
	case "convolution":
		outputs := right.Dims[slices.Index(strings.Split(kernelLayout.FindStringSubmatch(o.Text)[1], ", "), "o")]
		// The gaps of a dilated input are skipped.
		depth := max(right.Elements()/outputs/product(o.Ints("lhs_dilation", "lhs_dilate")), 1)
		return matmulShape{1, elements / outputs, depth, outputs}
	case "ragged_dot":
		return matmulShape{1, left.Dims[0], left.Elements() / left.Dims[0], o.Results[0].Dims[len(o.Results[0].Dims)-1]}
	}
	count := product(pick(left.Dims, o.Ints("lhs_batching_dimensions", "batching_dims")))
	depth := product(pick(left.Dims, o.Ints("lhs_contracting_dimensions", "contracting_dims")))
	rows := left.Elements() / count / depth
	return matmulShape{count, rows, depth, elements / count / rows}
}

// matmulSeconds returns the time in the matrix unit. That holds a square of one operand while the rows of the other
// pass through it, and the compiler may give either operand either part.
func (m model) matmulSeconds(o *op, s matmulShape) float64 {
	holding := func(passing, held int) float64 {
		return matmulShape{s.count, roundUp(passing, wordRows), roundUp(s.depth, m.MatrixUnit), roundUp(held, m.MatrixUnit)}.flops()
	}
	return min(holding(s.rows, s.columns), holding(s.columns, s.rows)) / (m.rateOf(o) * matmulEfficiency)
}

// rateOf returns the nominal operations a second for a matmul's dtype and precision.
func (m model) rateOf(o *op) float64 {
	t := o.Operands[0].Type
	if other := o.Operands[1].Type; other.Bits() > t.Bits() {
		t = other
	}
	isFloat, passes := strings.Contains(t.DType, "f"), 1
	switch {
	case t.Bits() <= 8 && isFloat:
		return m.Float8FLOPs
	case t.Bits() <= 8:
		return m.Int8FLOPs
	case t.DType == "bf16":
	case t.Bits() > wordBits || !isFloat:
		// A wider type is cut into terms of eight bits, and each pair of those that matters takes a pass.
		terms := t.Bits() / 8
		passes = terms * (terms + 1) / 2
	case strings.Contains(o.Text, "HIGHEST"):
		passes = 6
	case strings.Contains(o.Text, "HIGH"):
		passes = 3
	}
	return m.FLOPs / float64(passes*t.Parts()*t.Parts())
}

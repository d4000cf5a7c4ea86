package rules

import (
	"math"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("_cdist_forward", func(c *aten.Call) hlo.Value {
		return distances(c, pairDifferences(c, "x1", "x2"))
	}).Fixed("p")
	aten.Register("_cdist_backward", func(c *aten.Call) hlo.Value {
		differences := pairDifferences(c, "x1", "x2")
		dims := batchOf(differences, rowsOf(differences))
		return distanceGradient(c, differences, c.OpMath("grad_output").Reshape(dims...), c.OpMath("cdist").Reshape(dims...))
	}).Fixed("p")
	aten.Register("_euclidean_dist", func(c *aten.Call) hlo.Value {
		x, y := broadcastBatches(c.RealOpMath("x1"), c.RealOpMath("x2"))
		rows, last := rowDim(x), columnDim(x)
		scale := squaringScale(x.Abs().Amax(rows, last).Max(y.Abs().Amax(rows, last))).Unsqueeze(rows, last)
		x, y = x.Mul(scale), y.Mul(scale)
		squares := x.Square().Sum(last).Unsqueeze(last).Add(y.Square().Sum(last).Unsqueeze(rows))
		return squares.Sub(x.MatMul(y.MoveDim(last, rows)).Mul(2)).Max(0).Sqrt().Div(scale)
	})

	aten.Register("_pdist_forward", func(c *aten.Call) hlo.Value {
		c.Require(len(c.View("self").Sizes) == 2 && c.View("self").IsContiguous(), "self must be a contiguous matrix")
		square := distances(c, pairDifferences(c, "self", "self"))
		count := rowsOf(square) * (rowsOf(square) - 1) / 2
		if count == 0 {
			return c.Zeros(square.DType(), 0)
		}
		places := rowIndex(square).Lt(columnIndex(square)).Select(condensedPlaces(square), -1)
		return c.Zeros(square.DType(), count).Scatter([]int{0}, []hlo.Value{places}, square, hlo.Replace)
	}).Fixed("p")
	aten.Register("_pdist_backward", func(c *aten.Call) hlo.Value {
		differences := pairDifferences(c, "self", "self")
		square := func(name string) hlo.Value {
			places := condensedPlaces(differences.Sum(2))
			return onDiagonal(places).Select(0, c.OpMath(name).Gather([]int{0}, places))
		}
		return distanceGradient(c, differences, square("grad_output"), square("pdist"))
	}).Fixed("p")
}

// pairDifferences returns left[..., i, :] - right[..., j, :] at [..., i, j, :]. XLA fuses it into the sum.
func pairDifferences(c *aten.Call, left, right string) hlo.Value {
	x, y := broadcastBatches(matrixArg(c, left), matrixArg(c, right))
	c.Require(x.DType().IsFloat() && columnsOf(x) == columnsOf(y) && c.Float("p") >= 0, "it needs real points of one length, and p >= 0")
	return x.Unsqueeze(columnDim(x)).Sub(y.Unsqueeze(rowDim(y)))
}

// condensedPlaces returns where pdist puts the distance of each pair.
func condensedPlaces(square hlo.Value) hlo.Value {
	i, j := rowIndex(square).Convert(hlo.Int64), columnIndex(square).Convert(hlo.Int64)
	low, high := i.Min(j), i.Max(j)
	return low.Mul(square.Size(0)).Sub(low.Mul(low.Add(1)).Div(2)).Add(high.Sub(low).Sub(1))
}

func distances(c *aten.Call, differences hlo.Value) hlo.Value {
	gaps, last := differences.Abs(), columnDim(differences)
	switch p := c.Float("p"); {
	case p == 0:
		return gaps.Ceil().Min(1).Sum(last)
	case math.IsInf(p, 1):
		return gaps.Amax(last).Max(0)
	default:
		return reduction{x: gaps, dims: []int{last}}.norm(p)
	}
}

// distanceGradient returns the gradient for the left points. Where a distance has a kink, it is zero.
func distanceGradient(c *aten.Call, differences, grad, distance hlo.Value) hlo.Value {
	distance = asColumn(distance)
	slope := sign(differences)
	switch p := c.Float("p"); {
	case p == 0:
		slope = slope.Full(0)
	case p == 1:
	case p == 2:
		slope = distance.Eq(0).Select(0, differences.Div(distance))
	case math.IsInf(p, 1):
		slope = differences.Abs().Eq(distance).Select(slope, 0)
	default:
		slope = distance.Eq(0).Or(differences.Eq(0)).Select(0, slope.Mul(differences.Abs().Div(distance).Pow(p-1)))
	}
	return slope.Mul(asColumn(grad)).Sum(rowDim(differences))
}

package rules

import (
	"math"
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

func init() {
	aten.Register("segment_reduce", func(c *aten.Call) hlo.Value {
		c.Require(!c.Has("indices"), "it takes no indices")
		x := c.RealOpMath("data")
		s := segmentsOf(c, x)
		if !c.Has("offsets") && !c.Bool("unsafe") {
			lengths := c.Tensor("lengths").Convert(hlo.Int64)
			c.Fail(lengths.Lt(0), fault.Runtime, "lengths contains a negative value")
			c.Fail(lengths.Sum(s.axis).Ne(x.Size(s.axis)), fault.Runtime, "lengths does not sum to the size of data")
		}
		combine, initial := segmentReduction(c, x.DType())
		result := s.reduce(x, initial, combine)
		switch lengths := s.lengths.Convert(x.DType()); {
		case c.String("reduce") != "mean":
			return result
		case c.Has("initial"):
			return result.Div(lengths.Max(1))
		default:
			return result.Div(lengths)
		}
	})

	aten.Register("_segment_reduce_backward", func(c *aten.Call) hlo.Value {
		x := c.RealOpMath("data")
		s := segmentsOf(c, x)
		_, initial := segmentReduction(c, x.DType())
		grad, output := s.spread(c.OpMath("grad")), s.spread(c.OpMath("output"))
		switch c.String("reduce") {
		case "sum":
		case "mean":
			grad = grad.Div(s.spread(s.lengths).Convert(x.DType()))
		case "prod":
			// The output cannot be divided by a zero or a NaN, so there the others are multiplied anew.
			isZero, isNaN := x.Eq(0), x.IsNaN()
			elsewhere := func(is hlo.Value) hlo.Value { return s.count(is).Gt(is.Convert(hlo.Int32)) }
			others := s.spread(s.reduce(isZero.Or(isNaN).Select(1, x), initial, hlo.Value.Mul))
			others = elsewhere(isNaN).Select(math.NaN(), elsewhere(isZero).Select(others.Mul(0), others))
			grad = isZero.Or(isNaN).Select(grad.Mul(others), grad.Mul(output).Div(x))
		default:
			// The CPU kernel shares only positive gradients among ties.
			isBest := x.Eq(output).Or(x.IsNaN())
			grad = isBest.Select(grad.Gt(0).Select(grad.Div(s.count(isBest).Convert(x.DType())), grad), 0)
		}
		return s.covered.Select(grad, 0)
	})
}

func segmentReduction(c *aten.Call, dtype hlo.DType) (combine func(hlo.Value, hlo.Operand) hlo.Value, initial hlo.Value) {
	combine, initial = scatterReduction(c, dtype)
	if c.Has("initial") {
		initial = c.Scalar("initial", dtype)
	}
	return combine, initial
}

// segments cuts data along axis, in its own way for each position in the dimensions before it.
type segments struct {
	axis int
	// indices gives the place in the result of each element of data. covered is false if it has none.
	indices []hlo.Value
	covered hlo.Value
	// lengths has the shape of the result.
	lengths hlo.Value
}

func segmentsOf(c *aten.Call, x hlo.Value) segments {
	axis, offsets := c.Dim("axis", x.Rank()), c.Optional("offsets")
	if !offsets.Exists() {
		c.Require(c.Has("lengths"), "it needs lengths or offsets")
		lengths := c.Tensor("lengths")
		offsets = lengths.CumSum(axis).Pad(0, hlo.With(hlo.Repeat(0, axis+1), axis, 1), nil, nil)
	}
	c.Require(offsets.DType() == hlo.Int32 || offsets.DType() == hlo.Int64, "the segments cannot be %v", offsets.DType())
	c.Require(offsets.Rank() == axis+1 && slices.Equal(offsets.Dims()[:axis], x.Dims()[:axis]), "the segments do not match data")
	count, leading := offsets.Dim(axis)-1, hlo.Range(0, axis+1)
	owners := bisect(offsets, c.Iota(offsets.DType(), x.Dims()[:axis+1], axis), true).Sub(1)
	lengths := offsets.Narrow(axis, 1, count).Sub(offsets.Narrow(axis, 0, count))
	covered := owners.Ge(0).And(owners.Lt(lengths.Size(axis).Convert(owners.DType())))
	return segments{
		axis: axis, indices: indicesAlong(axis, owners), covered: covered.BroadcastIn(x.Dims(), leading...),
		lengths: lengths.BroadcastIn(hlo.With(x.Dims(), axis, count), leading...),
	}
}

func (s segments) reduce(x, initial hlo.Value, combine func(hlo.Value, hlo.Operand) hlo.Value) hlo.Value {
	return initial.BroadcastTo(s.lengths.Dims()).Scatter(hlo.Range(0, s.axis+1), s.indices, x, combine)
}

// spread gives each element of data its segment's value.
func (s segments) spread(x hlo.Value) hlo.Value {
	return x.Gather(hlo.Range(0, s.axis+1), s.indices...)
}

// count gives each element of data the number of true ones in its segment.
func (s segments) count(mask hlo.Value) hlo.Value {
	ones := mask.Convert(hlo.Int32)
	return s.spread(s.reduce(ones, ones.Const(0), hlo.Value.Add))
}

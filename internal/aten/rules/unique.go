package rules

import (
	"slices"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
)

// These ops find runs of equal elements, or make them.
func init() {
	for names, sorts := range map[string]bool{"_unique _unique2 unique_dim": true, "unique_consecutive unique_dim_consecutive": false} {
		aten.RegisterN(names, func(c *aten.Call) []hlo.Value { return unique(c, runsOf(c, sorts))[:len(c.Args().Op.Returns)] }).
			Measuring(func(c *aten.Call) hlo.Value { return countTrue(runsOf(c, sorts).opens) }).
			AtMost(func(c *aten.Call) []int { return []int{runsOf(c, sorts).opens.Type().Elements()} })
	}

	aten.Register("repeat_interleave", func(c *aten.Call) hlo.Value {
		repeats := repeatsOf(c)
		total := c.Arg("output_size").Int
		if !c.Has("output_size") {
			total = c.Measured()[0]
		}
		owners := runOwners(repeats.Convert(indexType(max(total, repeats.Dim(0)))).CumSum(0), total)
		c.Fail(repeats.Lt(0), fault.Runtime, "repeats can not be negative")
		c.Fail(repeats.Max(0).Sum(0).Ne(owners.Size(0)), fault.Runtime, "output_size is not the sum of repeats")
		return owners.Convert(c.View("repeats").DType)
	}).Measuring(func(c *aten.Call) hlo.Value {
		if c.Has("output_size") {
			return hlo.Value{}
		}
		return repeatsOf(c).Max(0).Sum(0)
	})
}

func repeatsOf(c *aten.Call) hlo.Value {
	repeats := c.Tensor("repeats")
	c.Require(repeats.Rank() == 1 && (repeats.DType() == hlo.Int32 || repeats.DType() == hlo.Int64), "repeats must be a vector of indices")
	return repeats.Convert(hlo.Int64)
}

// runOwners returns the run to which each of total positions belongs, given where each run ends.
func runOwners(ends hlo.Value, total int) hlo.Value {
	return ends.Builder().Zeros(ends.DType(), total).Scatter([]int{0}, []hlo.Value{ends}, ends.Const(1), hlo.Value.Add).CumSum(0)
}

// runs holds self's elements, or its slices along dim, in an order in which equal ones form runs.
type runs struct {
	// items lies along its first dimension. origins, if they were sorted, says where each came from.
	items, origins hlo.Value
	// opens marks the first item of each run.
	opens hlo.Value
}

func runsOf(c *aten.Call, sorts bool) (r runs) {
	x := c.Tensor("self")
	c.Require(aten.NotComplex(x.DType()), "it needs real numbers")
	r.items = x.Flatten()
	if c.Has("dim") {
		r.items = x.MoveDim(c.Dim("dim", x.Rank()), 0)
	}
	count, width := r.items.Dim(0), hlo.Product(r.items.Dims()[1:])
	c.Require(width > 0, "a dimension other than dim is empty")
	switch {
	case count == 0:
		r.opens = c.Zeros(hlo.Bool, 0)
		return r
	case sorts && r.items.Rank() == 1:
		r.items, r.origins = sorted(r.items, 0, false)
	case sorts:
		r.origins = lexicographicOrder(r.items.Reshape(count, width))
		r.items = r.items.Gather([]int{0}, r.origins)
	}
	differs := isUnequal(r.items, rolled(r.items, 0, 1)).Any(hlo.Range(1, r.items.Rank())...)
	r.opens = differs.Or(differs.Iota(0).Eq(0))
	return r
}

// lexicographicOrder returns the indices that sort a matrix's rows, by stable sorts from its last column to its first.
func lexicographicOrder(rows hlo.Value) hlo.Value {
	return hlo.While([]hlo.Value{rows.At(1, 0).Iota(0), rows.Size(1).Convert(hlo.Int32), rows},
		func(s []hlo.Value) hlo.Value { return s[1].Gt(0) },
		func(s []hlo.Value) []hlo.Value {
			order, column, rows := s[0], s[1].Sub(1), s[2]
			_, moves := sorted(rows.Gather([]int{0, 1}, order, column), 0, false)
			return []hlo.Value{order.Gather([]int{0}, moves.Convert(hlo.Int32)), column, rows}
		})[0]
}

// unique returns the first item of each run, the run of each item, and the length of each run.
func unique(c *aten.Call, r runs) []hlo.Value {
	count, sizes := c.Measured()[0], c.View("self").Sizes
	firsts := truePositions(r.opens, count)
	values, owners := r.items.Gather([]int{0}, firsts), r.opens.Convert(firsts.DType()).CumSum(0).Sub(1)
	end := r.opens.Size(0).Convert(firsts.DType())
	lengths := firsts.Pad(end, []int{-1}, []int{1}, nil).Sub(firsts)
	if r.origins.Exists() {
		owners = owners.Scatter([]int{0}, []hlo.Value{r.origins.Convert(firsts.DType())}, owners, hlo.Replace)
	}
	// The kernels for slices return all three, whatever was asked for.
	if c.Has("dim") && (len(sizes) > 1 || c.Int("dim") != 0 || c.Args().Op.Name != "aten::unique_consecutive") {
		dim := c.Dim("dim", len(sizes))
		c.Order(0, slices.Insert(hlo.Others(len(sizes), dim), 0, dim))
		return []hlo.Value{values.MoveDim(0, dim), owners.Convert(hlo.Int64), lengths.Convert(hlo.Int64)}
	}
	ifAsked := func(name string, x hlo.Value) hlo.Value {
		if !c.Bool(name) {
			return c.Zeros(hlo.Int64, 0)
		}
		return x.Convert(hlo.Int64)
	}
	return []hlo.Value{values, ifAsked("return_inverse", owners.Reshape(sizes...)), ifAsked("return_counts", lengths)}
}

package rules

import (
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/hlo"
)

func init() {
	for name, rank := range map[string]int{"mm": 2, "bmm": 3} {
		aten.Register(name, func(c *aten.Call) hlo.Value { return matMul(c, "self", "mat2", rank) }).Heavy()
	}
	aten.Register("mv", func(c *aten.Call) hlo.Value { return matVec(c, "self", "vec", 2) }).Heavy()
	aten.Register("dot", func(c *aten.Call) hlo.Value { return matVec(c, "self", "tensor", 1) })
	aten.Register("vdot", func(c *aten.Call) hlo.Value {
		x, y := factors(c, "self", "other")
		c.Require(x.Rank() == 1 && y.Rank() == 1, "it takes vectors")
		return x.Conj().Dot(y, hlo.Contraction{Left: []int{0}, Right: []int{0}})
	})
	aten.Register("linalg_cross", crossProduct)

	aten.Register("addmm", func(c *aten.Call) hlo.Value {
		return plusSelf(c, matMul(c, "mat1", "mat2", 2))
	}).Branching(scalingCase).Heavy()
	aten.Register("baddbmm", func(c *aten.Call) hlo.Value {
		return plusSelf(c, matMul(c, "batch1", "batch2", 3))
	}).Branching(scalingCase).Heavy()
	aten.Register("addmv", func(c *aten.Call) hlo.Value {
		return plusSelf(c, matVec(c, "mat", "vec", 2))
	}).Branching(scalingCase).Heavy()
	aten.Register("addbmm", plusSumOfMatMuls).Branching(scalingCase).Heavy()
	aten.Register("addr", plusOuterProduct).Branching(scalingCase)
}

// factors returns a matmul's operands in their own dtype, to which the result is rounded back unless out_dtype says otherwise.
func factors(c *aten.Call, left, right string) (x, y hlo.Value) {
	x, y = c.Tensor(left), c.Tensor(right)
	c.NarrowDType = x.DType()
	if c.Has("out_dtype") {
		c.NarrowDType = aten.DTypeOf(c.Int("out_dtype"))
		c.Require(c.NarrowDType == x.DType() || c.NarrowDType == aten.OpMathType(x.DType()), "out_dtype must be that of the operands, or float32 for 16-bit floats")
	}
	return x, y
}

func matMul(c *aten.Call, left, right string, rank int) hlo.Value {
	x, y := factors(c, left, right)
	c.Require(x.Rank() == rank, "%s must have %d dimensions", left, rank)
	return x.MatMul(y)
}

func matVec(c *aten.Call, left, right string, rank int) hlo.Value {
	x, y := factors(c, left, right)
	c.Require(x.Rank() == rank && y.Rank() == 1, "%s must have %d dimensions, and %s one", left, rank, right)
	return x.Dot(y, hlo.Contraction{Left: []int{rank - 1}, Right: []int{0}})
}

// The cases of beta*self + alpha*product. With beta zero, NaN in self must not reach the result.
const (
	scaledSum = iota
	plainSum
	productAlone
)

func scalingCase(a aten.Args) int {
	switch alpha, beta := a.Get("alpha"), a.Get("beta"); {
	case beta.AsFloat() == 0 && beta.Imag == 0:
		return productAlone
	case alpha.Int == 1 && beta.Int == 1:
		return plainSum
	}
	return scaledSum
}

// plusSelf returns beta*self + alpha*product. The rule must branch on scalingCase.
func plusSelf(c *aten.Call, product hlo.Value) hlo.Value {
	self := c.Tensor("self")
	c.Require(self.DType() == c.NarrowDType || c.Has("out_dtype") && aten.OpMathType(self.DType()) == c.NarrowDType, "self is %v, not %v", self.DType(), c.NarrowDType)
	self = aten.Widened(self).BroadcastTo(product.Dims())
	if c.Branch() == plainSum {
		return product.Add(self)
	}
	product = product.Mul(c.Scalar("alpha", product.DType()))
	if c.Branch() == productAlone {
		return product
	}
	return product.Add(self.Mul(c.Scalar("beta", product.DType())))
}

// plusSumOfMatMuls is addbmm. In narrow floats PyTorch rounds the sum after each matmul.
func plusSumOfMatMuls(c *aten.Call) hlo.Value {
	x, y := factors(c, "batch1", "batch2")
	c.Require(x.Rank() == 3 && y.Rank() == 3, "it takes batches of matrices")
	if aten.OpMathType(x.DType()) == x.DType() || x.Dim(0) < 2 {
		return plusSelf(c, x.Dot(y, hlo.Contraction{Left: []int{0, 2}, Right: []int{0, 1}}))
	}
	first, rest := splitAt(x.MatMul(y), 0, 1)
	start := []hlo.Value{c.Narrowed(plusSelf(c, first.Squeeze(0))), rest.Mul(c.Scalar("alpha", rest.DType()))}
	return countedLoop(sizeOf(rest, 0), start, func(i hlo.Value, s []hlo.Value) []hlo.Value {
		return []hlo.Value{aten.Widened(s[0]).Add(s[1].DynamicNarrow(0, i, 1).Squeeze(0)).Convert(s[0].DType()), s[1]}
	})[0]
}

// plusOuterProduct is addr. Unlike the matmuls, it promotes its operands as a pointwise op does.
func plusOuterProduct(c *aten.Call) hlo.Value {
	column, row := *c.View("vec1"), c.View("vec2")
	c.Require(len(column.Sizes) == 1 && len(row.Sizes) == 1, "vec1 and vec2 must be vectors")
	column.Sizes, column.Strides = []int{column.Sizes[0], 1}, []int{column.Strides[0], 1}
	c.Follow(c.View("self"))
	c.Follow(&column)
	c.Follow(row)

	dtype := aten.PromoteTypes(c.View("self").DType, aten.PromoteTypes(column.DType, row.DType))
	operand := func(name string) hlo.Value { return c.Tensor(name).Convert(dtype) }
	factor := func(name string) hlo.Value {
		kind := c.Arg(name).Kind
		c.Require(dtype == hlo.Bool && kind <= aten.Int || kind == aten.Int || kind > aten.Int && dtype.IsInexact(), "%s does not suit %v", name, dtype)
		return c.Scalar(name, dtype)
	}
	product := asColumn(operand("vec1").Mul(factor("alpha"))).Mul(operand("vec2"))
	self := operand("self").BroadcastTo(product.Dims()).Mul(factor("beta"))
	if c.Branch() == productAlone {
		return product
	}
	return self.Add(product)
}

func crossProduct(c *aten.Call) hlo.Value {
	x, y := factors(c, "self", "other")
	dim := c.Dim("dim", x.Rank())
	c.Require(x.Rank() == y.Rank() && x.Dim(dim) == 3 && y.Dim(dim) == 3, "it takes vectors of three elements, in tensors of one rank")
	turned := func(v hlo.Value, by int) hlo.Value {
		head, tail := splitAt(v, dim, by)
		return hlo.Concat(dim, tail, head)
	}
	return turned(x, 1).Mul(turned(y, 2)).Sub(turned(x, 2).Mul(turned(y, 1)))
}

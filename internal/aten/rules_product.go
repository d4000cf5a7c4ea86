package aten

import "torchtpu-go/internal/hlo"

func init() {
	for name, rank := range map[string]int{"mm": 2, "bmm": 3} {
		rule(name, func(c *Call) hlo.Value { return matrixProduct(c, "self", "mat2", rank) }).Heavy()
	}
	rule("mv", func(c *Call) hlo.Value { return vectorProduct(c, "self", "vec", 2) }).Heavy()
	rule("dot", func(c *Call) hlo.Value { return vectorProduct(c, "self", "tensor", 1) })

	rule("addmm", func(c *Call) hlo.Value {
		return plusSelf(c, matrixProduct(c, "mat1", "mat2", 2))
	}).Branching(scalingCase).Heavy()
	rule("baddbmm", func(c *Call) hlo.Value {
		return plusSelf(c, matrixProduct(c, "batch1", "batch2", 3))
	}).Branching(scalingCase).Heavy()
	rule("addmv", func(c *Call) hlo.Value {
		return plusSelf(c, vectorProduct(c, "mat", "vec", 2))
	}).Branching(scalingCase).Heavy()
}

// factors returns a product's operands in their own dtype, to which the result is rounded back.
func factors(c *Call, left, right string) (x, y hlo.Value) {
	if c.Has("out_dtype") {
		decline("out_dtype is for CUDA alone")
	}
	x, y = c.Tensor(left), c.Tensor(right)
	c.narrow = x.DType()
	return x, y
}

func matrixProduct(c *Call, left, right string, rank int) hlo.Value {
	x, y := factors(c, left, right)
	c.Require(x.Rank() == rank, "%s must have %d dimensions", left, rank)
	return x.MatMul(y)
}

func vectorProduct(c *Call, left, right string, rank int) hlo.Value {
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

func scalingCase(a Args) int {
	switch alpha, beta := a.Get("alpha"), a.Get("beta"); {
	case beta.AsFloat() == 0 && beta.Imag == 0:
		return productAlone
	case alpha.Int == 1 && beta.Int == 1:
		return plainSum
	}
	return scaledSum
}

// plusSelf returns beta*self + alpha*product. The rule must branch on scalingCase.
func plusSelf(c *Call, product hlo.Value) hlo.Value {
	self := c.Tensor("self")
	c.Require(self.DType() == c.narrow, "self is %v, not %v", self.DType(), c.narrow)
	self = widened(self).BroadcastTo(product.Dims())
	if c.Branch() == plainSum {
		return product.Add(self)
	}
	if product = product.Mul(c.Scalar("alpha", product.DType())); c.Branch() == productAlone {
		return product
	}
	return product.Add(self.Mul(c.Scalar("beta", product.DType())))
}

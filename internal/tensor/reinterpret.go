package tensor

import "torchtpu-go/internal/hlo"

// reinterpret returns x's bytes as an array of another type, cropped or extended with zeros.
func reinterpret(x hlo.Value, to hlo.Type) hlo.Value {
	from := x.DType()
	switch {
	case from == to.DType && x.Type().Elements() == to.Elements():
		return x.Reshape(to.Dims...)
	case from == to.DType:
		return x.Flatten().Resize([]int{to.Elements()}).Reshape(to.Dims...)
	case from == hlo.Bool:
		return reinterpret(x.Convert(hlo.Uint8), to)
	case from.IsComplex():
		return reinterpret(hlo.Stack(x.Rank(), x.Real(), x.Imag()), to)
	case to.DType == hlo.Bool:
		return reinterpret(x, hlo.Type{DType: hlo.Uint8, Dims: to.Dims}).Convert(hlo.Bool)
	case to.DType.IsComplex():
		rank := len(to.Dims)
		parts := reinterpret(x, hlo.Type{DType: to.DType.Real(), Dims: append(to.Dims[:rank:rank], 2)})
		return parts.At(rank, 0).Complex(parts.At(rank, 1))
	case from.Size() < to.DType.Size():
		parts := hlo.Type{DType: from, Dims: []int{to.Elements(), to.DType.Size() / from.Size()}}
		return reinterpret(x, parts).Bitcast(to.DType).Reshape(to.Dims...)
	}
	return reinterpret(x.Bitcast(to.DType), to)
}

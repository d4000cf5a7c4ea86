package cost

import "slices"

// scalars holds the values of the integers that are known where a block runs. A loop's counter is halfway.
type scalars map[*value]int

var integerOps = map[string]func(x, y int) int{
	"add":      func(x, y int) int { return x + y },
	"subtract": func(x, y int) int { return x - y },
	"multiply": func(x, y int) int { return x * y },
	"divide":   func(x, y int) int { return x / max(y, 1) },
	"minimum":  func(x, y int) int { return min(x, y) },
	"maximum":  func(x, y int) int { return max(x, y) },
}

// of evaluates an integer that does not depend on data.
func (known scalars) of(v *value) (number int, isKnown bool) {
	v = source(v)
	if number, isKnown = known[v]; isKnown || v.Op == nil || v.Elements() != 1 {
		return number, isKnown
	}
	operands := v.Op.Operands
	switch compute := integerOps[v.Op.Name]; {
	case compute != nil && len(operands) == 2:
		if x, isKnown := known.of(operands[0]); isKnown {
			y, isKnown := known.of(operands[1])
			return compute(x, y), isKnown
		}
		return 0, false
	case v.Op.Name == "convert" || v.Op.Name == "broadcast_in_dim":
		return known.of(operands[0])
	}
	return v.Op.Int()
}

// trips returns how often a loop runs its body, and what is known in there.
func (known scalars) trips(loop *op) (trips int, inside scalars) {
	condition, body := loop.Regions[0], bodyOf(loop)
	inside = scalars{}
	for i, operand := range loop.Operands {
		if number, isKnown := known.of(operand); isKnown && isInvariant(loop, i) {
			inside[condition.Params[i]], inside[body.Params[i]] = number, number
		}
	}
	// A counted loop compares a part of its state with an end, and adds a step to that part.
	if test := source(condition.Results[0]).Op; test != nil && test.Name == "compare" {
		if i := slices.Index(condition.Params, source(test.Operands[0])); i >= 0 {
			if bound := slices.Index(condition.Params, source(test.Operands[1])); bound >= 0 && isFromBool(loop.Operands[bound]) {
				// This is hlo.Rarely's loop.
				return 0, inside
			}
			first, hasFirst := known.of(loop.Operands[i])
			end, hasEnd := inside.of(test.Operands[1])
			inside[body.Params[i]] = first
			second, hasStep := inside.of(body.Results[i])
			if step := second - first; hasFirst && hasEnd && hasStep && step > 0 {
				trips = (max(end-first, 0) + step - 1) / step
				inside[body.Params[i]] = first + trips/2*step
				return trips, inside
			}
			delete(inside, body.Params[i])
		}
	}
	return blocksSliced(body.Ops), inside
}

func isFromBool(v *value) bool {
	o := source(v).Op
	return o != nil && o.Name == "convert" && o.Operands[0].DType == "i1"
}

// blocksSliced stands in for trips that depend on data, as those over the tiles that a mask leaves. The loop is
// taken to visit every block of what it slices. One that slices nothing runs once.
func blocksSliced(body []*op) (blocks int) {
	for _, o := range body {
		if o.Name == "dynamic_slice" {
			for d, size := range o.Results[0].Dims {
				blocks = max(blocks, roundUp(o.Operands[0].Dims[d], max(size, 1))/max(size, 1))
			}
		}
	}
	return max(blocks, 1)
}

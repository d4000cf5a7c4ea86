package hlo

import (
	"math"
	"strings"
)

// interval holds the integers from least through most. A Bool counts as 0 or 1.
type interval struct{ least, most int64 }

var (
	// anyInteger also stands for the Uint64 values that an int64 cannot hold.
	anyInteger = interval{math.MinInt64, math.MaxInt64}
	eitherBool = interval{0, 1}
)

func exactly(value int64) interval { return interval{value, value} }

// everyValueOf returns the interval that says nothing of an element. For a float that is all there is to say.
func everyValueOf(dtype DType) interval {
	bits := 8 * dtype.Size()
	switch {
	case dtype == Bool:
		return eitherBool
	case !dtype.IsInteger() || bits == 64:
		return anyInteger
	case dtype.IsUnsigned():
		return interval{0, 1<<bits - 1}
	}
	return interval{-1 << (bits - 1), 1<<(bits-1) - 1}
}

// wrappedTo returns what is left of the interval once its values are stored in a dtype.
func (a interval) wrappedTo(dtype DType) interval {
	all := everyValueOf(dtype)
	if a.least < all.least || a.most > all.most || a.least < 0 && dtype.IsUnsigned() {
		return all
	}
	return a
}

func (a interval) hull(b interval) interval {
	return interval{min(a.least, b.least), max(a.most, b.most)}
}

// isWithin reports whether no value needs more than the given bits, apart from its sign.
func (a interval) isWithin(bits int) bool { return a.least > -1<<bits && a.most < 1<<bits }

func (a interval) plus(b interval) interval {
	if !a.isWithin(62) || !b.isWithin(62) {
		return anyInteger
	}
	return interval{a.least + b.least, a.most + b.most}
}

func (a interval) negated() interval {
	if !a.isWithin(62) {
		return anyInteger
	}
	return interval{-a.most, -a.least}
}

// atCorners bounds an operation that is monotonic in each operand while the other is fixed.
func atCorners(a, b interval, apply func(x, y int64) int64) interval {
	corners := [...]int64{apply(a.least, b.least), apply(a.least, b.most), apply(a.most, b.least), apply(a.most, b.most)}
	return interval{min(corners[0], corners[1], corners[2], corners[3]), max(corners[0], corners[1], corners[2], corners[3])}
}

func (a interval) times(b interval) interval {
	if !a.isWithin(31) || !b.isWithin(31) {
		return anyInteger
	}
	return atCorners(a, b, func(x, y int64) int64 { return x * y })
}

func (a interval) over(b interval) interval {
	if b.least <= 0 {
		return anyInteger
	}
	return atCorners(a, b, func(x, y int64) int64 { return x / y })
}

// remainder has the sign of a, and is less than b in size.
func (a interval) remainder(b interval) interval {
	if b.least <= 0 {
		return anyInteger
	}
	return interval{max(min(a.least, 0), 1-b.most), min(max(a.most, 0), b.most-1)}
}

func (a interval) larger(b interval) interval {
	return interval{max(a.least, b.least), max(a.most, b.most)}
}
func (a interval) smaller(b interval) interval {
	return interval{min(a.least, b.least), min(a.most, b.most)}
}

// truth returns the Bool that is known to be true, or known to be false, or neither.
func truth(always, never bool) interval {
	switch {
	case always:
		return exactly(1)
	case never:
		return exactly(0)
	}
	return eitherBool
}

func (a interval) not() interval { return interval{1 - a.most, 1 - a.least} }

func (a interval) isBelow(b interval) interval { return truth(a.most < b.least, a.least >= b.most) }

func (a interval) equals(b interval) interval {
	return truth(a == b && a.least == a.most, a.most < b.least || b.most < a.least)
}

// comparisons holds the rule for each direction of a comparison.
var comparisons = map[string]func(a, b interval) interval{
	"EQ": interval.equals,
	"NE": func(a, b interval) interval { return a.equals(b).not() },
	"LT": interval.isBelow,
	"GE": func(a, b interval) interval { return a.isBelow(b).not() },
	"GT": func(a, b interval) interval { return b.isBelow(a) },
	"LE": func(a, b interval) interval { return b.isBelow(a).not() },
}

func itself(a, _ interval) interval { return a }

// intervalRule returns the rule of an elementwise instruction on integers or booleans, or nil if it has none.
// The rule need not mind the dtype's range. If the instruction has one operand, the second is to be ignored.
func intervalRule(in *instr, operand DType) func(a, b interval) interval {
	onBools := func(rule func(a, b interval) interval) func(a, b interval) interval {
		if operand == Bool {
			return rule
		}
		return nil
	}
	switch in.prim {
	case &convertOp.primitive:
		return itself
	case bitcastOp:
		// Between integers of one size, a value that both can hold has the same bits.
		if operand.Size() == in.typ.DType.Size() {
			return itself
		}
	case &addOp.primitive:
		return interval.plus
	case &subOp.primitive:
		return func(a, b interval) interval { return a.plus(b.negated()) }
	case &negOp.primitive:
		return func(a, _ interval) interval { return a.negated() }
	case &mulOp.primitive:
		return interval.times
	case &divOp.primitive:
		return interval.over
	case &remOp.primitive:
		return interval.remainder
	case &maxOp.primitive:
		return interval.larger
	case &minOp.primitive:
		return interval.smaller
	case &orOp.primitive:
		return onBools(interval.larger)
	case &andOp.primitive:
		return onBools(interval.smaller)
	case &notOp.primitive:
		return onBools(func(a, _ interval) interval { return a.not() })
	case &compareOp.primitive:
		_, direction, _ := strings.Cut(in.attributes[0].text, " ")
		return comparisons[direction]
	}
	return nil
}

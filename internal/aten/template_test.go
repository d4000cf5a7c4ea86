package aten

import (
	"testing"

	"torchtpu-go/internal/hlo"
)

func TestARuleThatBreaksDownIsToldFromOneThatRefuses(t *testing.T) {
	for name, test := range map[string]struct {
		build    func(*Call)
		panicked bool
	}{
		"refusal":       {func(c *Call) { c.Require(false, "no") }, false},
		"shapes":        {func(c *Call) { c.Zeros(hlo.Float32, 2).Add(c.Zeros(hlo.Float32, 3)) }, false},
		"index":         {func(c *Call) { c.Zeros(hlo.Float32, c.Ints("absent")[0]) }, true},
		"other builder": {func(c *Call) { c.Zeros(hlo.Float32).Add(new(hlo.Builder).Zeros(hlo.Float32)) }, true},
	} {
		_, refusal := lower(Signature{Args: Args{Op: &Op{}}}, &Rule{}, test.build)
		if refusal == nil || !refusal.Invalid || refusal.Panicked != test.panicked {
			t.Errorf("%s gave %+v", name, refusal)
		}
	}
}

package aten

import (
	"fmt"
	"testing"

	"torchtpu-go/internal/hlo"
)

func init() { Binary("add", OnAll, hlo.Value.Add) }

func TestParseOp(t *testing.T) {
	for schema, want := range map[string]string{
		"aten::add.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> Tensor(a!)":                 "[self other alpha out] [3] [Tensor] true",
		"aten::add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> Tensor(a!)":                         "[self other alpha] [0] [Tensor] true",
		"aten::_foreach_add_.Scalar(Tensor(a!)[] self, Scalar scalar) -> ()":                                        "[self scalar] [0] [] true",
		`aten::unknown(Tensor(a -> *) self, int[2] pad=[0, 1], str mode="a, (b)") -> (Tensor values, Tensor(b!)[])`: "[self pad mode] [] [Tensor Tensor[]] false",
		"other::add(Tensor self) -> Tensor[]":                                                                       "[self] [] [Tensor[]] false",
	} {
		op, err := ParseOp(schema)
		if err != nil {
			t.Fatal(err)
		}
		var names []string
		for _, param := range op.Params {
			names = append(names, param.Name)
		}
		if got := fmt.Sprint(names, op.destinations, op.Returns, op.Rule != nil); got != want {
			t.Errorf("%s\n got %s\nwant %s", schema, got, want)
		}
	}
}

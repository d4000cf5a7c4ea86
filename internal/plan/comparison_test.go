package plan

import (
	"encoding/json"
	"testing"

	"torchtpu-go/internal/host"
)

func TestAComparisonKeepsTheUsersOrderAndNamesTheBestSlices(t *testing.T) {
	request, err := NewRequest(host.Host{}, "v5e-1,v5e-4,v6e-4", []string{"v5e-4=1", "v6e:2x2 = $9"}, " Model ")
	if err != nil {
		t.Fatal(err)
	}
	on := func(tpu, topology string, fits bool, seconds, dollars float64) *Report {
		r := passing()
		r.TPU, r.Topology, r.Fits, r.StepSeconds, r.Dollars = tpu, topology, fits, seconds, dollars
		r.Price = request.Candidates[request.indexOf(topology)].Price
		return r
	}
	p, err := request.Present([]*Report{on("v6e-4", "v6e:2x2", true, 1, 2.5), on("v5e-1", "v5e:1x1", false, 0.1, 0), on("v5e-4", "v5e:2x2", true, 2, 0.5)})
	if err != nil || !p.Passes {
		t.Fatal(p.Passes, err)
	}
	for _, form := range []string{p.Text, p.HTML} {
		requireContains(t, form, "a step is estimated to be shortest on v6e-4, and cheapest on v5e-4.", "no price", "$2.50")
	}
	var top map[string]any
	if err := json.Unmarshal([]byte(p.JSON), &top); err != nil {
		t.Fatal(err)
	}
	slices := top["slices"].([]any)
	if top["tpu"] != "v5e-1" || top["dollars_per_hour"] != nil || top["failures"] == nil || len(slices) != 3 || slices[2].(map[string]any)["dollars_per_hour"] != 9.0 {
		t.Errorf("got %s", p.JSON)
	}
}

func TestABadPriceIsRefusedWithItsCause(t *testing.T) {
	for price, want := range map[string]string{
		"v6e-8": "as in v6e-8=12.50", "v6e-8=1,50": "as in", "v6e-8=-1": "above zero", "v6e-8=nan": "above zero", "v6e-8=inf": "above zero",
		"v6e-4=2": "v6e-4 is not among", "v9=2": "no TPU called", "v6e-8=3": "another price",
	} {
		if _, err := NewRequest(host.Host{}, "v6e-8", []string{"v6e-8=2", price}, ""); err == nil {
			t.Errorf("%s is taken", price)
		} else {
			requireContains(t, err.Error(), "--price "+price, want)
		}
	}
}

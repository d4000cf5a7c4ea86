package plan

import (
	"strings"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/tpus"
)

// Saving is what a lower precision would take off the device's time in a step, by the cost model.
type Saving struct {
	// Setting is the line of Python that lowers it.
	Setting string  `json:"setting"`
	Seconds float64 `json:"saves_seconds"`
	Share   float64 `json:"share"`
	// StepSeconds is the time of a step after it, which the host may bound.
	StepSeconds float64 `json:"estimated_seconds_per_step"`
}

// lowering takes the matmuls, or else the convolutions, that have one precision down to another.
type lowering struct {
	ofConvolutions bool
	from, to       hlo.Precision
}

var lowerings = []lowering{
	{false, hlo.Highest, hlo.High}, {false, hlo.Highest, hlo.Default}, {false, hlo.High, hlo.Default},
	{true, hlo.Highest, hlo.Default}, {true, hlo.High, hlo.Default},
}

func spelt(p hlo.Precision) string { return "precision " + p.String() + ">" }

// reaches leaves out the matmuls that heed no setting, such as those of a factorisation.
func (l lowering) reaches(o *stablehlo.Op) bool {
	if !strings.Contains(o.Text, spelt(l.from)) || o.Operands[0].DType == "bf16" {
		return false
	}
	name := o.Origin[strings.LastIndex(o.Origin, "/")+1:]
	return aten.HeedsPrecision(name) && aten.IsConvolution(name) == l.ofConvolutions
}

// sharesSaved returns the part of a program's modelled time that each lowering would save.
func sharesSaved(main *stablehlo.Block, slice tpus.Slice, seconds float64) map[lowering]float64 {
	shares := map[lowering]float64{}
	for _, l := range lowerings {
		texts := map[*stablehlo.Op]string{}
		for o := range main.Walk() {
			if l.reaches(o) {
				texts[o], o.Text = o.Text, strings.ReplaceAll(o.Text, spelt(l.from), spelt(l.to))
			}
		}
		if len(texts) > 0 && seconds > 0 {
			shares[l] = 1 - cost.Of(main, slice).Seconds.Total()/seconds
		}
		for o, text := range texts {
			o.Text = text
		}
	}
	return shares
}

// savings lists the settings that each save a hundredth of the device's time more than the one before.
func (w weighing) savings(t TimeByKind) (all []Saving) {
	saved := map[lowering]float64{}
	begin, end := w.lastStep()
	for _, launch := range w.launches[begin:end] {
		c := w.costs[launch.collected]
		for l, share := range c.sharesSaved {
			saved[l] += share * c.Seconds.Total()
		}
	}
	fromHighest, hasHighest := saved[lowering{false, hlo.Highest, hlo.Default}]
	fromHigh := saved[lowering{false, hlo.High, hlo.Default}]
	// Beside matmuls of the highest precision, those of a high one have a setting of their own, as in a recurrent layer.
	ofMatMuls := fromHigh
	if hasHighest {
		ofMatMuls = fromHighest
	}
	ofConvolutions := saved[lowering{true, hlo.Highest, hlo.Default}] + saved[lowering{true, hlo.High, hlo.Default}]
	last := 0.0
	for _, s := range []Saving{
		{Setting: `torch.set_float32_matmul_precision("high")`, Seconds: saved[lowering{false, hlo.Highest, hlo.High}]},
		{Setting: `torch.set_float32_matmul_precision("medium")`, Seconds: ofMatMuls},
		{Setting: "torch.tpu.precision(torch.tpu.Precision.DEFAULT)", Seconds: fromHighest + fromHigh + ofConvolutions},
	} {
		if s.Seconds-last > t.Total()/100 {
			s.Share, s.StepSeconds = s.Seconds/t.Total(), max(t.Total()-s.Seconds, t.Host)
			all, last = append(all, s), s.Seconds
		}
	}
	return all
}

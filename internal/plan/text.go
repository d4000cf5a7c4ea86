package plan

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// section is one row of a report, with the findings under it.
type section struct {
	Title, Text string
	Findings    []Finding
}

func size(bytes int) string { return humanize.IBytesN(uint64(bytes), 3) }

// duration gives two or three digits, which is all that an estimate has.
func duration(seconds float64) string {
	switch {
	case seconds >= 100:
		return fmt.Sprintf("%.0f s", seconds)
	case seconds >= 0.9995:
		return fmt.Sprintf("%.3g s", seconds)
	case seconds >= 0.9995e-3 || seconds == 0:
		return fmt.Sprintf("%.3g ms", seconds*1e3)
	}
	return fmt.Sprintf("%.3g µs", seconds*1e6)
}

func dollars(amount float64) string {
	if amount > 0 && amount < 0.1 {
		return fmt.Sprintf("$%.*f", 1-int(math.Floor(math.Log10(amount))), amount)
	}
	return fmt.Sprintf("$%.2f", amount)
}

func percent(share float64) string {
	if share < 0.0095 && share > 0 {
		return "under 1%"
	}
	return fmt.Sprintf("%.0f%%", 100*share)
}

// ranged gives an estimate with its range, unless that is no wider than it.
func ranged[T any](show func(T) string, likely T, ends [2]T) string {
	if show(ends[0]) == show(ends[1]) {
		return show(likely)
	}
	return fmt.Sprintf("%s (%s to %s)", show(likely), show(ends[0]), show(ends[1]))
}

// between gives only the range of an estimate.
func between[T any](show func(T) string, ends [2]T) string {
	if show(ends[0]) == show(ends[1]) {
		return show(ends[0])
	}
	return show(ends[0]) + " to " + show(ends[1])
}

// Passes reports whether the whole script ran, compiles and fits.
func (r *Report) Passes() bool { return r.Compiles && r.Fits && !r.Raised && r.Programs > 0 }

// Verdict answers the question that a plan is made for.
func (r *Report) Verdict() string {
	verdict := "It compiles and fits on " + r.TPU + "."
	switch {
	case r.Programs == 0 && r.Fits:
		verdict = `It ran nothing on "tpu", so there is nothing to plan.`
	case !r.Fits:
		verdict = r.shortfall()
	case !r.Compiles:
		verdict = "It does not compile for " + r.TPU + "."
	case r.Raised:
		verdict = "Whether all of it would fit on " + r.TPU + " is unknown."
	case r.Estimator == byModel:
		verdict = "It fits on " + r.TPU + "."
	}
	if r.Raised {
		return "The script failed, so this is only the plan so far. " + verdict
	}
	return verdict
}

func (r *Report) shortfall() string {
	text := "It does not fit on " + r.TPU
	switch {
	case r.PeakBytes > r.Memory:
		text += ": it needs " + between(size, [2]int{r.PeakBytes - r.Memory, max(r.PeakBytes, r.PeakRange[1]) - r.Memory}) + " more on each device"
	case r.PeakRange[1] > r.Memory:
		text = "It may not fit on " + r.TPU + ": the upper estimate is " + size(r.PeakRange[1]-r.Memory) + " over"
	}
	if len(r.WouldFit) > 0 {
		return text + ". It would fit on " + english.WordSeries(r.WouldFit, "or") + "."
	}
	return text + ". No TPU has that much on one device."
}

// Period names what the times of the report cover.
func (r *Report) Period() string {
	if r.Steps == 0 {
		return "the whole run"
	}
	return "the last step"
}

// Bound names what bounds a step, for a sentence.
func (r *Report) Bound() string {
	return map[string]string{"compute": "compute", "memory": "memory traffic", "links": "the links", "host": "the host"}[r.BoundBy]
}

func (r *Report) runSection() section {
	ran := english.Plural(r.Steps, "optimizer step", "") + ", on one device"
	if r.Ranks > 1 {
		ran = fmt.Sprintf("%s, as rank 0 of %d", english.Plural(r.Steps, "optimizer step", ""), r.Ranks)
	}
	if r.IsDry {
		ran += ". Dry: reads gave zeros, and sizes that depend on data are upper bounds"
	}
	return section{"Run", ran, nil}
}

func (r *Report) timeSections() []section {
	kinds := fmt.Sprintf("compute %s, memory %s, links %s; ", duration(r.ByKind.Compute), duration(r.ByKind.Memory), duration(r.ByKind.Links))
	if r.ByKind.Host > 0 {
		kinds += "meanwhile the host " + duration(r.ByKind.Host) + ", as measured here"
	} else {
		kinds += "the host is left out, since measuring it takes two optimizer steps"
	}
	sections := []section{
		{"Time", fmt.Sprintf("%s for %s, bound by %s, at %s of peak FLOP/s",
			ranged(duration, r.StepSeconds, r.StepRange), r.Period(), r.Bound(), percent(r.ShareOfPeak)), nil},
		{"", kinds, r.SlowestLines},
	}
	title := "Precision"
	for _, s := range r.LowerPrecisions {
		text := fmt.Sprintf("%s would save the device %s (%s), and leave %s", s.Setting, duration(s.Seconds), percent(s.Share), duration(s.StepSeconds))
		sections, title = append(sections, section{title, text, nil}), ""
	}
	if r.Price > 0 {
		unit := map[bool]string{true: "steps", false: "runs"}[r.Steps > 0]
		sections = append(sections, section{"Cost", fmt.Sprintf("%s for 1,000 %s, at %s an hour", ranged(dollars, r.Dollars, r.DollarsRange), unit, dollars(r.Price)), nil})
	}
	return sections
}

func (r *Report) sections() []section {
	listed := func(dtypes []string) string { return cmp.Or(english.WordSeries(dtypes, "and"), "none") }
	total := func(title string, findings []Finding) section {
		count := 0
		for _, finding := range findings {
			count += finding.Count
		}
		return section{title, fmt.Sprint(count), findings}
	}
	estimator := "the cost model, with no compiler"
	programs := fmt.Sprintf("%d, in which the checker finds %s that a TPU refuses", r.Programs, english.Plural(len(r.Failures), "op", ""))
	if r.Estimator == byLibtpu {
		estimator, programs = "libtpu's compiler, and the cost model for collectives", fmt.Sprintf("%d of %d compile", r.Programs-len(r.Failures), r.Programs)
	}
	sections := []section{
		r.runSection(),
		{"Estimator", estimator, nil},
		{"Dtypes", "parameters: " + listed(r.ParameterDTypes) + "; matmuls: " + listed(r.MatMulDTypes), nil},
		{"Programs", programs, r.Failures},
		{"Peak HBM", ranged(size, r.PeakBytes, r.PeakRange) + " of " + size(r.Memory) + " on each device", nil},
		{"", fmt.Sprintf("parameters %s, gradients %s, optimizer state %s, the rest %s",
			size(r.AtPeak.Parameters), size(r.AtPeak.Gradients), size(r.AtPeak.State), size(r.AtPeak.Rest)), r.LargestLines},
	}
	if r.RecomputedBytes > 0 {
		sections = append(sections, section{"Recomputes", size(r.RecomputedBytes) + " of activations in each step, which the peak and the time count", nil})
	}
	if r.LargestBatch != nil {
		sections = append(sections, section{"Batch", r.LargestBatch.sentence(), nil})
	}
	sections = append(sections, r.timeSections()...)
	if len(r.RecipeFlags) > 0 {
		sections = append(sections, section{"Flags", fmt.Sprintf("published recipes set LIBTPU_INIT_ARGS=%q", strings.Join(r.RecipeFlags, " ")), nil})
	}
	return append(sections, total("Warnings", r.Warnings), total("Recompiles", r.Recompiles), total("Host reads", r.HostReads), total("Fallbacks", r.Fallbacks))
}

// Amount says how much of the run a finding accounts for.
func (f Finding) Amount() string {
	switch {
	case f.Bytes > 0:
		return size(f.Bytes)
	case f.Share > 0:
		return percent(f.Share)
	}
	return fmt.Sprintf("%dx", f.Count)
}

// Place says where a finding comes from.
func (f Finding) Place() string { return cmp.Or(f.Where, "a library") }

// Sentence says what to do, and what it would bring.
func (a Advice) Sentence() string {
	outcome := map[bool]string{true: "fits", false: "is still too much"}[a.Fits]
	return fmt.Sprintf("If you %s, the upper estimate falls from %s to %s, which %s.", a.What, size(a.PeakBytes+a.Saves), size(a.PeakBytes), outcome)
}

// Text renders the report for a terminal, with only the first few findings of each kind.
func (r *Report) Text() string {
	const most = 3
	var w strings.Builder
	fmt.Fprintf(&w, "Plan for %s on %s\n", r.Command, r.TPU)
	for _, s := range r.sections() {
		fmt.Fprintf(&w, "  %-11s %s\n", s.Title, s.Text)
		for _, f := range s.Findings[:min(len(s.Findings), most)] {
			what, _, _ := strings.Cut(f.What, "\n")
			fmt.Fprintf(&w, "  %20s %s: %.200s\n", f.Amount(), f.Place(), what)
		}
	}
	w.WriteString(r.Verdict())
	for _, advice := range r.Advice {
		w.WriteString("\n  " + advice.Sentence())
	}
	return w.String()
}

package plan

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
)

// section is one row of a report, with the findings under it.
type section struct {
	Title, Text string
	Findings    []Finding
}

func size(bytes int) string { return humanize.IBytesN(uint64(bytes), 3) }

// Passes reports whether the whole script ran, compiles and fits.
func (r *Report) Passes() bool { return r.Compiles && r.Fits && !r.Raised && r.Programs > 0 }

// Verdict answers the question that a plan is made for.
func (r *Report) Verdict() string {
	verdict := "It compiles and fits on " + r.TPU + "."
	switch {
	case r.Programs == 0 && r.Fits:
		verdict = `It ran nothing on "tpu", so there is nothing to plan.`
	case !r.Fits:
		verdict = "It does not fit on " + r.TPU
		if r.PeakBytes > r.Memory {
			verdict += ": it needs " + size(r.PeakBytes-r.Memory) + " more on each device"
		}
		if r.WouldFit != nil {
			verdict += ". It would fit on " + english.WordSeries(r.WouldFit, "or") + "."
		} else {
			verdict += ". No TPU has that much: shard it over more chips, or use a smaller batch."
		}
	case !r.Compiles:
		verdict = "It does not compile for " + r.TPU + "."
	}
	if r.Raised {
		return "The script failed, so this is only the plan so far. " + verdict
	}
	return verdict
}

func (r *Report) sections() []section {
	listed := func(dtypes []string) string { return cmp.Or(english.WordSeries(dtypes, "and"), "none") }
	counted := func(title string, findings []Finding) section {
		total := 0
		for _, finding := range findings {
			total += finding.Count
		}
		return section{title, fmt.Sprint(total), findings}
	}
	ran, period := english.Plural(r.Steps, "optimizer step", ""), "the last step"
	if r.Steps == 0 {
		period = "the whole run"
	}
	if r.Ranks > 1 {
		ran += fmt.Sprintf(", as rank 0 of %d", r.Ranks)
	}
	if r.IsDry {
		ran += ". Dry: reads gave zeros, and sizes that depend on data are upper bounds"
	}
	estimate := "libtpu gave no estimate"
	if seconds := time.Duration(r.StepSeconds * float64(time.Second)); r.StepCycles > 0 {
		estimate = fmt.Sprintf("about %v for %s (the compiler's estimate, without the host or the network)", seconds.Round(10*time.Microsecond), period)
	}
	return []section{
		{"Run", ran, nil},
		{"Dtypes", "parameters: " + listed(r.ParameterDTypes) + "; matmuls: " + listed(r.MatMulDTypes), nil},
		{"Programs", fmt.Sprintf("%d of %d compile", r.Programs-len(r.Failures), r.Programs), r.Failures},
		{"Peak HBM", size(r.PeakBytes) + " of " + size(r.Memory) + " on each device", nil},
		{"", fmt.Sprintf("parameters %s, gradients %s, optimizer state %s, the rest %s",
			size(r.AtPeak.Parameters), size(r.AtPeak.Gradients), size(r.AtPeak.State), size(r.AtPeak.Rest)), nil},
		{"Time", estimate, r.Costliest},
		counted("Recompiles", r.Recompiles), counted("Host reads", r.HostReads), counted("Fallbacks", r.Fallbacks),
	}
}

// Amount says how much of the run a finding accounts for.
func (f Finding) Amount() string {
	if f.Share > 0 {
		return fmt.Sprintf("%.0f%%", 100*f.Share)
	}
	return fmt.Sprintf("%dx", f.Count)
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
			fmt.Fprintf(&w, "  %15s %s: %.200s\n", f.Amount(), cmp.Or(f.Where, "a library"), what)
		}
	}
	return w.String() + r.Verdict()
}

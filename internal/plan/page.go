package plan

import (
	_ "embed"
	"fmt"
	"html/template"
	"math"
	"slices"
	"strings"
)

//go:embed page.html
var pageSource string

var page = template.Must(template.New("page").Parse(pageSource))

const plotWidth, plotHeight = 720.0, 240.0

// band is one kind of memory, drawn from the axis up to its sum with the kinds below it.
type band struct{ Name, Class, Points string }

type tick struct {
	Y     float64
	Label string
}

type plot struct {
	Bands []band
	Ticks []tick
	// Limit is the device's memory, and Upper the upper estimate of the peak.
	Limit, Upper tick
}

// top returns the most that any slice's plot must show, so that all have one scale.
func (c comparison) top() float64 {
	top := 1
	for _, r := range c {
		top = max(top, r.Memory, r.PeakRange[1])
		for _, split := range r.Timeline {
			top = max(top, split.Total())
		}
	}
	return float64(top)
}

func (r *Report) plot(top float64) (p plot) {
	// Ticks fall on powers of two.
	spacing := math.Exp2(math.Ceil(math.Log2(top / 5)))
	top = math.Ceil(top/spacing) * spacing
	y := func(bytes float64) float64 { return math.Round(plotHeight * (1 - bytes/top)) }
	for bytes := 0.0; bytes <= top; bytes += spacing {
		p.Ticks = append(p.Ticks, tick{y(bytes), size(int(bytes))})
	}
	p.Limit = tick{y(float64(r.Memory)), r.TPU + " has " + size(r.Memory)}
	p.Upper = tick{y(float64(r.PeakRange[1])), "Upper estimate, " + size(r.PeakRange[1])}
	width := plotWidth / float64(len(r.Timeline))
	for i, name := range []string{"The rest", "Gradients", "Optimizer state", "Parameters"} {
		var points strings.Builder
		for at, s := range r.Timeline {
			bytes := []int{s.Total(), s.Parameters + s.State + s.Gradients, s.Parameters + s.State, s.Parameters}[i]
			fmt.Fprintf(&points, "%.1f,%v %.1f,%[2]v ", float64(at)*width, y(float64(bytes)), float64(at+1)*width)
		}
		p.Bands = append(p.Bands, band{name, fmt.Sprint("band", i), fmt.Sprintf("0,%v %s%v,%[1]v", plotHeight, &points, plotWidth)})
	}
	return p
}

// bar is some time, as stripes whose widths are in percent of the longest bar beside it.
type bar struct {
	Label, Total string
	Stripes      []stripe
}

type stripe struct {
	Kind, Time string
	Width      float64
}

// bars returns one for the device and one for the host of each slice, all on one scale.
func (c comparison) bars() (bars []bar) {
	longest := math.SmallestNonzeroFloat64
	for _, r := range c {
		longest = max(longest, r.StepSeconds)
	}
	of := func(kind string, seconds float64) stripe {
		return stripe{kind, duration(seconds), math.Round(1e4*seconds/longest) / 100}
	}
	for _, r := range c {
		t := r.ByKind
		bars = append(bars, bar{r.TPU, "about " + duration(t.Total()), []stripe{of("compute", t.Compute), of("memory", t.Memory), of("links", t.Links)}})
		if t.Host > 0 {
			bars = append(bars, bar{"its host", duration(t.Host), []stripe{of("host", t.Host)}})
		}
	}
	return bars
}

// html renders the plans as one page that loads nothing.
func (c comparison) html() (string, error) {
	var plans []map[string]any
	for _, r := range c {
		plans = append(plans, map[string]any{"Report": r, "Sections": r.sections(), "Plot": r.plot(c.top())})
	}
	var w strings.Builder
	err := page.Execute(&w, map[string]any{
		"First": c[0], "Comparison": c, "Passes": slices.ContainsFunc(c, (*Report).Passes), "Bars": c.bars(), "Plans": plans,
	})
	return w.String(), err
}

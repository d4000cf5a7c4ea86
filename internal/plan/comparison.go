package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// Presentation is the plans of a request, in each form that a user may ask for.
type Presentation struct {
	Text string `json:"text"`
	HTML string `json:"html"`
	JSON string `json:"json"`
	// Passes says that the script would run on one of the slices at least.
	Passes bool `json:"passes"`
}

// comparison is the plans of one script, in the order in which the user named their slices.
type comparison []*Report

// Present takes a report for each of the request's slices, in any order.
func (r Request) Present(reports []*Report) (p Presentation, err error) {
	c := comparison(slices.SortedFunc(slices.Values(reports), func(a, b *Report) int { return r.indexOf(a.Topology) - r.indexOf(b.Topology) }))
	text, err := json.MarshalIndent(struct {
		*Report
		Slices comparison `json:"slices"`
	}{c[0], c}, "", " ")
	if err != nil {
		return p, err
	}
	html, err := c.html()
	return Presentation{c.text(), html, string(text) + "\n", slices.ContainsFunc(c, (*Report).Passes)}, err
}

func (c comparison) text() string {
	var w strings.Builder
	for _, r := range c {
		w.WriteString(r.Text() + "\n\n")
	}
	if len(c) > 1 {
		table := tabwriter.NewWriter(&w, 0, 0, 3, ' ', 0)
		for _, row := range c.Table() {
			fmt.Fprintln(table, strings.Join(row, "\t"))
		}
		table.Flush()
		w.WriteString(c.Verdict())
	}
	return strings.TrimSpace(w.String())
}

// Table returns a row of titles, and then one for each slice. Its figures are ranges, since the upper end decides whether a script fits.
func (c comparison) Table() [][]string {
	rows := [][]string{{"Slice", "Ranks", "Fits", "Peak HBM", "Step", "Bound by", "Of peak FLOP/s"}}
	isPriced := slices.ContainsFunc(c, func(r *Report) bool { return r.Price > 0 })
	if isPriced {
		rows[0] = append(rows[0], "1,000 steps")
	}
	for _, r := range c {
		row := []string{
			r.TPU, fmt.Sprint(r.Ranks), r.fitsInAWord(), between(size, r.PeakRange) + " of " + size(r.Memory),
			between(duration, r.StepRange), r.BoundBy, percent(r.ShareOfPeak),
		}
		if r.Price > 0 {
			row = append(row, between(dollars, r.DollarsRange))
		} else if isPriced {
			row = append(row, "no price")
		}
		rows = append(rows, row)
	}
	return rows
}

// fitsInAWord says yes only of a script that has run to its end.
func (r *Report) fitsInAWord() string {
	switch {
	case !r.Fits && r.PeakBytes <= r.Memory && r.PeakRange[1] > r.Memory:
		return "maybe not"
	case !r.Fits:
		return "no"
	case r.Raised || r.Programs == 0:
		return "unknown"
	case !r.Compiles:
		return "does not compile"
	}
	return "yes"
}

// Verdict names the best of the slices on which the script would run.
func (c comparison) Verdict() string {
	passing := slices.DeleteFunc(slices.Clone(c), func(r *Report) bool { return !r.Passes() })
	switch {
	case len(passing) > 1:
	case len(passing) == 0 && slices.ContainsFunc(c, func(r *Report) bool { return r.Raised }):
		return "The script failed, so these are only the plans so far."
	case len(passing) == 0 && c[0].Programs == 0:
		return c[0].Verdict()
	case len(passing) == 0 && slices.ContainsFunc(c, func(r *Report) bool { return r.fitsInAWord() == "maybe not" }):
		return "It is not sure to fit on any of these."
	case len(passing) == 0:
		return "It would run on none of these."
	default:
		return "Of these, it would run only on " + passing[0].TPU + "."
	}
	fastest := slices.MinFunc(passing, func(a, b *Report) int { return cmp.Compare(a.StepSeconds, b.StepSeconds) })
	verdict := "Of those that it fits on, a step is estimated to be shortest on " + fastest.TPU
	if !slices.ContainsFunc(passing, func(r *Report) bool { return r.Price == 0 }) {
		verdict += ", and cheapest on " + slices.MinFunc(passing, func(a, b *Report) int { return cmp.Compare(a.Dollars, b.Dollars) }).TPU
	}
	if slices.ContainsFunc(passing, func(r *Report) bool { return r.Ranks != fastest.Ranks }) {
		return verdict + ". A step on more ranks may cover more data."
	}
	return verdict + "."
}

package plan

import (
	"strings"
	"testing"
)

func pageOf(t *testing.T, r *Report) string {
	t.Helper()
	html, err := comparison{r, passing()}.html()
	if err != nil {
		t.Fatal(err)
	}
	return html
}

func TestThePageEscapesWhateverAScriptSupplies(t *testing.T) {
	const markup, escaped = `</title><em class="x">&`, "&lt;/title&gt;&lt;em class=&#34;x&#34;&gt;&amp;"
	for field, set := range map[string]func(r *Report){
		"command": func(r *Report) { r.Command = markup },
		"dtype":   func(r *Report) { r.ParameterDTypes = []string{markup} },
		"file":    func(r *Report) { r.HostReads = []Finding{{Where: markup}} },
		"op":      func(r *Report) { r.Fallbacks = []Finding{{What: markup}} },
		"line":    func(r *Report) { r.LargestLines = []Finding{{Where: markup, Bytes: 1}} },
		"error":   func(r *Report) { r.Failures = []Finding{{What: markup}} },
	} {
		r := passing()
		set(r)
		if html := pageOf(t, r); strings.Contains(html, "<em") || !strings.Contains(html, escaped) {
			t.Errorf("the %s is not escaped in:\n%s", field, html)
		}
	}
}

func TestThePageShowsEveryFindingAndLoadsNothing(t *testing.T) {
	r := passing()
	for range 10 {
		r.HostReads = append(r.HostReads, Finding{What: "item", Where: "train.py:9", Count: 1})
	}
	html := pageOf(t, r)
	requireContains(t, html, `class="verdict good"`, r.Verdict())
	if count := strings.Count(html, "train.py:9"); count != 10 {
		t.Errorf("it shows %d of 10 findings", count)
	}
	for _, load := range []string{"src=", "href=", "url(", "@import"} {
		if strings.Contains(html, load) {
			t.Errorf("it has %s", load)
		}
	}
}

func TestThePlotStacksTheKindsOfMemory(t *testing.T) {
	r := passing()
	r.Memory = 8 * gibibyte
	bands := r.plot(8 * gibibyte).Bands
	// The top of the plot is 8 GiB, and the bands reach 8, 4, 3 and 1 GiB.
	for i, y := range []string{"0", "120", "150", "210"} {
		if want := "0,240 0.0," + y + " 720.0," + y + " 720,240"; bands[i].Points != want {
			t.Errorf("%s has the points %q, want %q", bands[i].Name, bands[i].Points, want)
		}
	}
}

func TestPlotsShareAScaleThatHoldsEachLimitAndUpperEstimate(t *testing.T) {
	small, large := passing(), passing()
	small.Memory, small.PeakRange[1], large.Memory = 4*gibibyte, 32*gibibyte, 64*gibibyte
	top := comparison{small, large}.top()
	if s, l := small.plot(top), large.plot(top); s.Limit.Y != 225 || s.Upper.Y != 120 || l.Limit.Y != 0 {
		t.Errorf("the lines are at %v, %v and %v", s.Limit, s.Upper, l.Limit)
	}
}

func TestAScriptThatFailedIsNeverSaidToFit(t *testing.T) {
	r := passing()
	r.Raised = true
	c := comparison{r, r}
	if text := c.text(); c.Table()[1][2] != "unknown" || strings.Contains(text, "It fits") || strings.Contains(text, "none of these") {
		t.Errorf("got:\n%s", text)
	}
}

func TestARunWithNoLaunchesHasNoPlot(t *testing.T) {
	if html, _ := (comparison{{}}).html(); strings.Contains(html, "<svg") {
		t.Errorf("got:\n%s", html)
	}
}

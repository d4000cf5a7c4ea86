package schedule

import (
	"slices"
	"strings"
	"testing"
)

// layersOf has a slice for each letter. Little is alive before a capital, and a digit multiplies one row.
func layersOf(letters string, work int) *layers {
	l := &layers{}
	for _, letter := range letters {
		crossing, oneRow := 4, 0
		if 'A' <= letter && letter <= 'Z' {
			crossing = 1
		} else if '0' <= letter && letter <= '9' {
			oneRow = 1
		}
		l.kinds, l.nodes, l.work = append(l.kinds, uint64(letter)), append(l.nodes, 8), append(l.work, work)
		l.crossing, l.oneRow = append(l.crossing, crossing), append(l.oneRow, oneRow)
	}
	return l
}

func TestLayersAreCutWhereTheyRepeat(t *testing.T) {
	for _, c := range []struct {
		name, letters string
		work          int
		want          []int
	}{
		{"heavy layers", "x" + strings.Repeat("aab", 4) + "y", minLinkWork / 2, []int{1, 4, 7, 10, 13}},
		{"light layers", "x" + strings.Repeat("ab", 10) + "y", 1, []int{1, 7, 13, 19}},
		{"where least is alive", "x" + strings.Repeat("abC", 4) + "y", minLinkWork, []int{3, 6, 9, 12}},
		{"two stages", "abcdabcd" + "x" + "efghefgh", minLinkWork, []int{0, 4, 8, 9, 13, 17}},
		{"light decoding", strings.Repeat("12a", 9), minLinkWork / 27, nil},
		{"heavy decoding", strings.Repeat("12a", 4), minLinkWork / 4, []int{0, 3, 6, 9, 12}},
		{"no repeats", "abcdefghijkl", minLinkWork, nil},
		{"too few ops", "xababy", minLinkWork, nil},
	} {
		if got := layersOf(c.letters, c.work).cuts(0, len(c.letters)); !slices.Equal(got, c.want) {
			t.Errorf("%s: the cuts are %v, not %v", c.name, got, c.want)
		}
	}
}

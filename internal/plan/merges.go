package plan

import (
	"slices"

	"torchtpu-go/internal/outcome"
)

// A merged launch is known only after its parts, and perhaps some later launches, have been noted. So each part is marked, and
// they all give way to it once the run has ended.

// No window has half this many launches.
const mostRecent = 1 << 16

// addMerged notes that a launch stands for some recent ones.
func (r *Run) addMerged(launch *outcome.Launch) {
	merged := &launched{collected: r.Collector.Add(launch)}
	for _, part := range launch.Parts {
		merged.sites = append(merged.sites, part.Sites...)
		if moment, isKnown := r.recent[part]; isKnown {
			r.launches[moment].merged, merged.device = merged, r.launches[moment].device
		}
	}
	merged.collected.sites = merged.sites
}

// joinMerged puts each merged launch in the place of its parts. What only passes between those is then one of its temporaries.
func (r *Run) joinMerged() {
	var joined []launched
	// moments holds the new moment of each launch, and of the end.
	moments := make([]int, len(r.launches)+1)
	for i, l := range r.launches {
		if l.merged == nil {
			joined = append(joined, l)
		} else if i == 0 || r.launches[i-1].merged != l.merged {
			joined = append(joined, *l.merged)
		}
		moments[i] = len(joined) - 1
	}
	moments[len(r.launches)] = len(joined)
	at := func(moment int) int {
		if moment == never {
			return never
		}
		return moments[moment]
	}
	r.blocks = slices.DeleteFunc(r.blocks, func(b *block) bool {
		return b.born < b.died && b.died <= len(r.launches) && b.role == noRole && b.op != fromHost &&
			r.launches[b.born].merged != nil && r.launches[b.born].merged == r.launches[b.died-1].merged
	})
	for _, b := range r.blocks {
		died := at(b.died)
		if b.born < b.died && b.died != never {
			died = at(b.died-1) + 1
		}
		b.born, b.died, b.firstUse = at(b.born), died, at(b.firstUse)
	}
	for i, end := range r.stepEnds {
		r.stepEnds[i] = at(end)
	}
	r.launches, r.clock, r.recent = joined, len(joined), nil
}

package cost

// XLA starts a collective as early as it can, and waits for it as late as it can. Meanwhile it runs the program's
// work that neither feeds it nor needs it. That work is taken to hide a collective only while arithmetic bounds it,
// since a collective needs HBM too, and to hide only one at a time, since they share the links.

// hideCollectives takes from the share of each collective the time that passes beside other runs. It returns that time.
func (s *schedule) hideCollectives(shares []Share) (hidden float64) {
	var spare []float64
	for at, exchange := range s.runs {
		if exchanges[exchange.root.Name] == 0 {
			continue
		}
		if spare == nil {
			for _, share := range shares {
				spare = append(spare, share.Seconds.Compute)
			}
		}
		isOrdered := s.orderedWith(at)
		for i, r := range s.runs {
			if !isOrdered[r] {
				beside := min(spare[i], shares[at].Seconds.Links)
				spare[i], shares[at].Seconds.Links, hidden = spare[i]-beside, shares[at].Seconds.Links-beside, hidden+beside
			}
		}
	}
	return hidden
}

// orderedWith marks a run, those that it needs, and those that need it.
func (s *schedule) orderedWith(at int) map[*run]bool {
	before, after := map[*run]bool{s.runs[at]: true}, map[*run]bool{s.runs[at]: true}
	for i := at; i >= 0; i-- {
		for v := range s.runs[i].reads {
			if writer := s.writers[v]; writer != nil && before[s.runs[i]] {
				before[writer] = true
			}
		}
	}
	for _, r := range s.runs[at+1:] {
		for v := range r.reads {
			if after[s.writers[v]] {
				after[r], before[r] = true, true
			}
		}
	}
	return before
}

package cost

import "slices"

// exchanges gives the time of each collective, as a multiple of that of an all-gather of the whole array.
var exchanges = map[string]float64{"all_gather": 1, "reduce_scatter": 1, "all_reduce": 2, "all_to_all": 1, "collective_permute": 1}

// A message takes about this long to cross one link, and a collective to begin.
const secondsToHop, secondsToMeet = 1e-6, 5e-6

func (m model) exchangeSeconds(o *op) float64 {
	ranks := len(o.Ints("replica_groups"))
	bytes := float64(max(m.bytes(o.Operands[0]), m.bytes(o.Results[0])))
	if o.Name == "collective_permute" {
		return secondsToMeet + bytes/(m.LinkBandwidth*linkEfficiency)
	}
	return m.groupSeconds(o.Name, ranks, bytes)
}

func (m model) groupSeconds(name string, ranks int, bytes float64) float64 {
	if ranks < 2 {
		return 0
	}
	links, hops, longest := m.routeOf(ranks)
	if name == "all_to_all" {
		// The chunks of half of the members cross the middle of the longest side.
		bytes *= max(float64(longest)/4, 1)
	}
	sent := bytes * float64(ranks-1) / float64(ranks)
	return secondsToMeet + exchanges[name]*max(sent/(float64(links)*m.LinkBandwidth*linkEfficiency), float64(hops)*secondsToHop)
}

// routeOf lays a group along the slice's axes, from the shortest on. It returns the links that a device sends on at
// once, the hops to the farthest member, and the group's longest side. A ring sends both ways.
func (m model) routeOf(ranks int) (links, hops, longest int) {
	chips := (ranks + m.Devices - 1) / m.Devices
	for _, side := range slices.Sorted(slices.Values(m.Shape)) {
		span := min(side, chips)
		chips, longest = (chips+span-1)/span, max(longest, span)
		switch {
		case span == side && m.IsRing(side):
			links, hops = links+2, hops+span/2
		case span > 1:
			links, hops = links+1, hops+span-1
		}
	}
	return max(links, 1), max(hops, 1), longest
}

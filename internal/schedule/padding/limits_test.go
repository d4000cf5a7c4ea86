package padding

import "testing"

func TestBucketsSuitTilesAndBoundTheirWaste(t *testing.T) {
	for size := 1; size < 1<<16; size++ {
		bucket := Above(size)
		wastes := size > 8 && bucket >= 2*size || size > 512 && 2*bucket >= 3*size
		if bucket < size || bucket%8 != 0 || bucket > 64 && bucket%128 != 0 || wastes {
			t.Fatalf("%d goes to %d", size, bucket)
		}
	}
}

func TestRelatedSizesOutgrowAProgramTogether(t *testing.T) {
	// A length, that length less one, and its product with a batch of three.
	sizes := []size{{now: 20, before: 27, uses: 9}, {now: 19, before: 26, uses: 2}, {now: 60, before: 81, uses: 4}}
	chooseLimits(sizes)
	if sizes[0].limit != 32 || sizes[1].limit != 31 || sizes[2].limit != 96 {
		t.Errorf("got %+v", sizes)
	}
}

func TestAShortLastBatchIsPaddedNoFurtherThanAWholeOne(t *testing.T) {
	sizes := []size{{now: 70, before: 100, beforeIsSteady: true, uses: 1}}
	chooseLimits(sizes)
	if sizes[0].limit != 100 {
		t.Errorf("got %+v", sizes)
	}
}

package canon

import (
	"math"
	"math/rand"
	"reflect"
	"testing"
)

type named struct {
	content string
	id      Digest `key:"id"`
}

type sample struct {
	flag     bool
	small    int32
	count    int
	number   float64
	name     string
	sizes    []int
	rows     [][]int
	children []sample
	next     *sample
	options  map[string]string
	shared   *named
	callback func() `key:"-"`
}

var samples Encoder[sample]

func TestEachDifferenceShows(t *testing.T) {
	seen := map[Digest]int{}
	values := []sample{
		{}, {flag: true}, {small: 1}, {small: -1}, {count: 1}, {count: -1},
		{number: math.Copysign(0, -1)}, {number: math.NaN()}, {name: "\x00"}, {name: "a"},
		{sizes: []int{0}}, {sizes: []int{0, 0}}, {rows: [][]int{nil}}, {rows: [][]int{{1}, nil}}, {rows: [][]int{nil, {1}}},
		{children: []sample{{}}}, {children: []sample{{name: "a"}}}, {next: &sample{}}, {next: &sample{next: &sample{}}},
		{options: map[string]string{"a": "b"}}, {options: map[string]string{"ab": ""}}, {options: map[string]string{"a": "", "b": ""}},
		{shared: &named{}}, {shared: &named{id: Digest{15: 1}}},
	}
	for i, value := range values {
		for j := range values {
			if samples.Equal(&value, &values[j]) != (i == j) {
				t.Errorf("Equal is wrong about samples %d and %d", i, j)
			}
		}
		if earlier, found := seen[samples.Sum(&value)]; found {
			t.Errorf("samples %d and %d have one key", earlier, i)
		}
		seen[samples.Sum(&value)] = i
	}
}

func TestWhatIsEqualOrLeftOutDoesNotShow(t *testing.T) {
	plain := sample{shared: &named{}}
	other := sample{sizes: []int{}, options: map[string]string{}, shared: &named{content: "a"}, callback: func() {}}
	if samples.Sum(&plain) != samples.Sum(&other) || !samples.Equal(&plain, &other) {
		t.Error("the keys differ")
	}
	var whole Encoder[named]
	if whole.Sum(plain.shared) == whole.Sum(other.shared) || whole.Sum(&named{id: Digest{1}}) != whole.Sum(&named{}) {
		t.Error("a struct's own key must cover its content, and not its id")
	}
}

// Few choices, all near the bytes that frame a leaf, make near misses likely.
func randomSample(r *rand.Rand, depth int) (s sample) {
	s.count, s.name = r.Intn(2)*5, []string{"", "\x00", "\x06\x01"}[r.Intn(3)]
	for range r.Intn(3) {
		s.sizes = append(s.sizes, r.Intn(2))
	}
	for range r.Intn(depth + 1) {
		s.children = append(s.children, randomSample(r, depth-1))
	}
	if r.Intn(4) == 0 {
		s.options = map[string]string{"a": s.name, "b": "", "c": "c"}
	}
	return s
}

func TestKeysAreEqualExactlyWhenValuesAre(t *testing.T) {
	r, seen := rand.New(rand.NewSource(1)), map[string]sample{}
	for range 20000 {
		s := randomSample(r, r.Intn(3))
		key := string(samples.Append(nil, &s))
		if earlier, found := seen[key]; found && !reflect.DeepEqual(earlier, s) || key != string(samples.Append(nil, &s)) {
			t.Fatalf("%+v and %+v", earlier, s)
		}
		seen[key] = s
	}
}

func TestValuesAreEqualExactlyWhenKeysAre(t *testing.T) {
	r, equal := rand.New(rand.NewSource(2)), 0
	for range 50000 {
		a, b := randomSample(r, r.Intn(2)), randomSample(r, r.Intn(2))
		want := string(samples.Append(nil, &a)) == string(samples.Append(nil, &b))
		if samples.Equal(&a, &b) != want {
			t.Fatalf("%+v and %+v", a, b)
		}
		if want {
			equal++
		}
	}
	if equal == 0 {
		t.Error("no pair was equal")
	}
}

func TestAFieldWithNoEncodingIsRefused(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("an interface was left out in silence")
		}
	}()
	var e Encoder[struct{ anything any }]
	e.Sum(&struct{ anything any }{})
}

// Package padding decides which programs run padded, and to what sizes.
//
// The programs of one model that have the same ops and wiring form a family. The first member runs at its exact sizes.
// When the family returns in a later step with other sizes, those that changed become variables, and one padded variant
// serves every member that fits its limits. Choices depend on the sequence of ops alone.
package padding

import (
	"fmt"
	"slices"
	"strings"

	"torchtpu-go/internal/canon"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/memo"
	"torchtpu-go/internal/program"
)

// Mode says when to pad. The values are part of the Python API.
type Mode int

const (
	Auto Mode = iota
	Off
	// Poison is Auto, with NaN and extreme integers in the padding.
	Poison
	// Force is Poison for every program, from its first launch.
	Force
)

// Request is a launch whose sizes are to be chosen.
type Request struct {
	Program *program.Program
	Inputs  []Input
	Step    int
	Mode    Mode
	// IsDeterministic asks for a choice that follows from the program alone.
	IsDeterministic bool
	// IsSingleOp says that the program is one kernel of irregular work.
	IsSingleOp bool
}

// Input is what is known of one of the program's.
type Input struct {
	// Stored is the type in which it lies on the device.
	Stored      *hlo.Type
	IsParameter bool
}

// Choice answers a Request. The zero Choice runs a program as it is.
type Choice struct {
	// Padded comes from Program.WithKernels, and Sizes holds the values of its variables.
	Padded *program.Program
	Sizes  []int
	// Splits lists the kernels before which the program is to be cut. A choice is then made for each part.
	Splits   []int
	IsOpByOp bool
	// Note explains the choice to a user, should it need a compile.
	Note string
}

// History is what has been seen of programs and their sizes. The limits on its tables only bound its memory.
type History struct {
	outlines memo.Fading[outline]
	models   memo.Fading[model]
	members  memo.Fading[member]
	// kinds holds, for each kind of kernel, the streak of steps that have had it in a program that none could foresee.
	kinds map[uint64]streak
	// familiar is the streak of all such steps. Each new kind halves it.
	familiar streak
	// mixes holds the streak of steps in which an irregular family has come back with the same buckets.
	mixes memo.Fading[streak]

	// The rest changes no choice. instances spares the equal layers of a model from each measuring their program again.
	instances memo.Table[*instance]
	canonical memo.Table[Choice]
	verifies  bool
	wanted    key
	key       []byte
}

// NewHistory returns an empty History. One that verifies panics if a padded program is not what it would build anew.
func NewHistory(verifies bool) *History {
	return &History{
		outlines: memo.NewFading[outline](1 << 9), models: memo.NewFading[model](1 << 9), members: memo.NewFading[member](1 << 13),
		kinds: map[uint64]streak{}, mixes: memo.NewFading[streak](1 << 12),
		instances: memo.New[*instance](1<<4, nil), canonical: memo.New[Choice](1<<10, nil), verifies: verifies,
	}
}

// key is what the tables go by: a program's digest or outline, in a mode, with any sizes that matter.
type key struct {
	program canon.Digest
	mode    Mode
	sizes   []int
}

var keys canon.Encoder[key]

func (h *History) keyOf(r *Request, program canon.Digest, sizes []int) []byte {
	h.wanted = key{program, r.Mode, sizes}
	h.key = keys.Append(h.key[:0], &h.wanted)
	return h.key
}

// outline is what is known of the programs with the same ops and wiring.
type outline struct {
	key canon.Digest
	// isIrregular holds until it has earned a compile by its returns.
	isIrregular bool
	returns     streak
	// models counts the steps that have brought parameters of new sizes, and shared is the family of those that have none of their own.
	models streak
	shared family
}

// model is an outline with parameters of certain sizes.
type model struct {
	outline *outline
	// family is its own once it has earned one by its returns.
	family  *family
	returns streak
}

// member is what is known of one program at exact sizes.
type member struct {
	model *model
	// run counts the family's rounds in a row, up to lastRound, that have had this member.
	run, lastRound int
	isExact        bool
}

// Choose answers a request, and notes it.
func (h *History) Choose(r *Request) Choice {
	switch {
	case r.Mode == Force:
		return forced(newInstance(r.Program))
	case r.IsDeterministic:
		return h.chooseCanonical(r)
	}
	m := h.memberOf(r)
	o := m.model.outline
	if o.isIrregular = o.isIrregular && !o.returns.earns(r.Step); o.isIrregular {
		return h.opByOp(r)
	}
	if m.model.family == &o.shared && m.model.returns.earns(r.Step) {
		m.model.family = &family{}
	}
	f := m.model.family
	f.count(m, r.Step)
	// The sizes of a single op say nothing of those around it, and to change its padding would take programs too.
	if m.run == settlingSteps+1 && !m.isExact && !r.IsSingleOp {
		m.isExact = true
		return Choice{Note: "its sizes have settled, so it is no longer padded"}
	}
	if m.isExact && !r.hasPaddedInputs() {
		return Choice{}
	}
	choice := h.chooseIn(f, m, r)
	if h.verifies && choice.Padded != nil {
		f.verify(newInstance(r.Program), choice.Padded, r.Mode == Poison)
	}
	return choice
}

func (h *History) memberOf(r *Request) *member {
	m, known := h.members.At(h.keyOf(r, r.Program.Digest(), nil), r.Step)
	if known {
		return m
	}
	key, parameters := r.Program.Outline(), r.parameterSizes()
	o, known := h.outlines.At(h.keyOf(r, key, nil), r.Step)
	if !known {
		o.key, o.isIrregular = key, h.noteUnforeseen(r, newOutlineSteps)
	}
	if m.model, known = h.models.At(h.keyOf(r, key, parameters), r.Step); !known {
		m.model.outline, m.model.family = o, &o.shared
		if o.models.add(r.Step) <= newModelSteps || parameters == nil {
			m.model.family = &family{}
		}
	}
	return m
}

func (r *Request) parameterSizes() (sizes []int) {
	for i, input := range r.Inputs {
		if input.IsParameter {
			sizes = append(sizes, r.Program.Inputs[i].Dims...)
		}
	}
	return sizes
}

func (r *Request) hasPaddedInputs() bool {
	return !slices.EqualFunc(r.Inputs, r.Program.Inputs, func(input Input, t hlo.Type) bool { return input.Stored.Equal(t) })
}

func (h *History) instanceOf(r *Request) *instance {
	in, known := h.instances.Get(h.keyOf(r, r.Program.Digest(), nil))
	if !known {
		in = newInstance(r.Program)
		h.instances.Put(h.key, in)
	}
	return in.launched(r)
}

// String gives a line to each family whose programs do not simply run at their exact sizes.
func (h *History) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "programs seen: %d\n", h.members.Len())
	irregular, isListed := 0, map[*family]bool{}
	for m := range h.models.Values() {
		f := m.family
		if m.outline.isIrregular || f.isIrregular {
			irregular++
		}
		for _, v := range f.variants {
			if !isListed[f] {
				fmt.Fprintf(&text, "%s: %s\n", strings.Join(v.program.Ops(), ", "), v.note)
			}
		}
		isListed[f] = true
	}
	fmt.Fprintf(&text, "kinds of program that run op by op: %d\n", irregular)
	return text.String()
}

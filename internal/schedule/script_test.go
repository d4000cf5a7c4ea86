package schedule

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
	"torchtpu-go/internal/program"
	"torchtpu-go/internal/tape"
)

// script records statements such as these, with semicolons between them:
//
//	x = 4 8      puts an array of that size on the device
//	y = sin x    calls an op, and gives its result to a new variable, or else writes it to the old one
//	free y
//	step
//
// An op adds up its operands. Its name says what else it is: mm is heavy, each is a foreach op, check has a check,
// put writes to a part of its operand, view is a view's, and sum0, sum1 and sum2 are collectives with that Group.
type script struct {
	*tape.Tape
	variables map[string]*variable
	kernels   map[string]*kernel.Kernel
}

type variable struct{ value *tape.Value }

func (v *variable) Value() *tape.Value  { return v.value }
func (v *variable) Restore(*tape.Value) {}
func (v *variable) Bytes() int          { return 1 }

type collective struct{ kernel.Collective }

func (collective) Devices() []int   { return []int{0, 1} }
func (collective) RunsOnHost() bool { return false }

func record(text string) *script {
	s := &script{tape.New(), map[string]*variable{}, map[string]*kernel.Kernel{}}
	s.Span = &tape.Span{}
	return s.add(text)
}

func (s *script) add(text string) *script {
	for statement := range strings.SplitSeq(text, ";") {
		switch words := strings.Fields(statement); {
		case len(words) == 0:
		case words[0] == "step":
			s.Steps.End()
		case words[0] == "free":
			s.Replace(s.variables[words[1]].value, nil)
			delete(s.variables, words[1])
		case words[2][0] <= '9':
			t := hlo.Type{DType: hlo.Float32}
			for _, word := range words[2:] {
				size, _ := strconv.Atoi(word)
				t.Dims = append(t.Dims, size)
			}
			s.variables[words[0]] = &variable{s.Adopt(&tape.Cell{Type: t}, tape.Stamp{})}
			s.variables[words[0]].value.Retain()
		default:
			s.call(words[0], words[2], words[3:])
		}
	}
	return s
}

func (s *script) call(result, op string, arguments []string) {
	var operands []*tape.Value
	key := op
	for _, name := range arguments {
		operands, key = append(operands, s.variables[name].value), fmt.Sprint(key, s.variables[name].value.Type)
	}
	if s.kernels[key] == nil {
		s.kernels[key] = kernelFor(op, operands)
	}
	s.Steps.GoOn()
	value := &s.Record(s.kernels[key], operands, make([]uint64, len(s.kernels[key].NumberBytes)))[0]
	if group, isCollective := strings.CutPrefix(op, "sum"); isCollective {
		s.Last().Group = int32(group[0] - '0')
	}
	if v := s.variables[result]; v != nil {
		s.Overwrite(v, v.value, value, tape.Stamp{})
	} else {
		value.Retain()
	}
	s.variables[result] = &variable{value}
	s.EndOp(kindOfOp(op))
}

func kindOfOp(op string) tape.OpKind {
	return tape.NewOpKind(op, strings.HasPrefix(op, "mm"), strings.HasPrefix(op, "each"))
}

func kernelFor(op string, operands []*tape.Value) *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: op}}
	x := b.Input(kernel.Operand, operands[0].Type)
	for _, other := range operands[1:] {
		y := b.Input(kernel.Operand, other.Type)
		x = x.Add(y.Sum(y.AllDims()...).BroadcastTo(x.Type().Dims))
	}
	switch {
	case op == "check":
		b.Check(kernel.Check{Message: "negative"}, x.Lt(0))
	case op == "put":
		return b.Kernel(x.UpdateAlong(0, b.Zeros(hlo.Float32, 1), b.Int(hlo.Int32, 0)))
	case op == "view":
		b.Label.Name = ""
		return b.Kernel(x.UpdateAlong(0, b.Zeros(hlo.Float32, 1), b.Input(kernel.Number, hlo.Type{DType: hlo.Int32})).Neg())
	case strings.HasPrefix(op, "sum"):
		b.Collective = collective{}
	}
	return b.Kernel(x.Neg())
}

func (s *script) work() *tape.Work {
	var w tape.Work
	w.Read(s.Thread)
	return &w
}

// through runs only the named passes.
func (s *script) through(t *testing.T, policy Policy, names ...string) *planner {
	t.Helper()
	p := &planner{Work: s.work(), Policy: policy, history: NewHistory(true)}
	for _, name := range names {
		i := slices.IndexFunc(passes, func(pass pass) bool { return pass.name == name })
		if i < 0 {
			t.Fatalf("there is no pass %q", name)
		}
		passes[i].run(p)
	}
	return p
}

// cut plans the work, and gives the results cells, as a stream would.
func (s *script) cut(history *History, policy Policy) Schedule {
	w := s.work()
	planned := Plan(w, history, policy)
	for _, l := range planned.Launches {
		for i, id := range l.Outputs {
			s.Memory.Occupy(w.Values[id], &tape.Cell{Type: l.Program.Results[i]})
		}
	}
	for ; len(s.Writes) > 0 && s.Writes[0].After <= planned.Count; s.Writes = s.Writes[1:] {
		s.Writes[0].Old.Release()
	}
	for i := range planned.Count {
		s.Nodes[i].Drop()
	}
	s.Remove(planned.Count)
	s.Repeat = planned.Repeat
	return planned
}

// flush returns the launches of all the work.
func (s *script) flush(history *History, policy Policy) (launches []Launch) {
	for policy.Cut = Last; len(s.Nodes) > 0; {
		launches = append(launches, s.cut(history, policy).Launches...)
	}
	s.Restart()
	return launches
}

// partsOf gives the names of the ops, with a bar between two parts.
func partsOf(p *planner) string {
	var words []string
	for _, part := range p.parts {
		for _, i := range part {
			words = append(words, p.Nodes[i].Kernel.Name)
		}
		words = append(words, "|")
	}
	return strings.TrimSuffix(strings.Join(words, " "), " |")
}

func sizesOf(launches []Launch) (sizes []int) {
	for _, l := range launches {
		sizes = append(sizes, len(l.Nodes))
	}
	return sizes
}

func distinct(launches []Launch) int {
	keys := map[string]*program.Program{}
	for _, l := range launches {
		keys[string(l.Program.Key())] = l.Program
	}
	return len(keys)
}

// numbered returns count statements, in which each # is the statement's number.
func numbered(count int, statement string) (text string) {
	for i := range count {
		text += strings.ReplaceAll(statement, "#", strconv.Itoa(i)) + ";"
	}
	return text
}

package aten

import (
	"fmt"
	"regexp"
	"strings"

	"torchtpu-go/internal/tape"
)

// Op is one overload of a PyTorch operator.
type Op struct {
	// ID stands for the op in keys. Whoever parses ops gives each its own.
	ID int `key:"id"`
	// Name has the namespace but not the overload, as in "aten::add_".
	Name     string
	Overload string
	Params   []Param
	// Returns holds the type of each result.
	Returns []string
	// Rule is nil if no Go rule serves the op.
	Rule *Rule
	// Caller takes the place of Rule if it calls a function that Python must trace first.
	Caller *Rule
	// Foreach says that Rule serves one position of the op's lists at a time.
	Foreach bool
	Kind    tape.OpKind
	Caution Caution
	// destinations are the parameters that take the results: the out= ones, or an in-place op's first.
	destinations []int
}

// Param is one parameter of an Op.
type Param struct {
	Name, Type string
	// Written is true if the op may change the tensor. Out is true if it may resize it too.
	Written, Out bool
	// varies says that the number is passed at run time, and that a signature holds only its kind.
	varies bool
}

var (
	schemaPattern = regexp.MustCompile(`^([\w:]+)(?:\.(\w+))?\((.*)\) -> \(?(.*)$`)
	// Aliases, list defaults and string defaults may hold commas and spaces.
	aliasPattern   = regexp.MustCompile(`\([^()]*\)`)
	defaultPattern = regexp.MustCompile(`=(\[[^\]]*\]|"[^"]*"|'[^']*'|[^,]*)`)
)

// ParseOp reads a schema such as "aten::add.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)".
func ParseOp(schema string) (*Op, error) {
	parts := schemaPattern.FindStringSubmatch(schema)
	if parts == nil {
		return nil, fmt.Errorf("cannot read the schema %s", schema)
	}
	op := &Op{Name: parts[1], Overload: parts[2]}
	keywordOnly := false
	for _, words := range declarations(parts[3]) {
		keywordOnly = keywordOnly || words[0] == "*"
		if len(words) < 2 {
			continue
		}
		written := strings.Contains(words[0], "!")
		if written && keywordOnly {
			op.destinations = append(op.destinations, len(op.Params))
		}
		op.Params = append(op.Params, Param{
			Name: words[1], Type: strings.ReplaceAll(words[0], "!", ""), Out: written && keywordOnly,
			// The schemas of batch normalisation do not declare that it updates these.
			Written: written || strings.HasPrefix(words[1], "running_") && !strings.Contains(op.Name, "backward"),
		})
	}
	for _, words := range declarations(parts[4]) {
		if name := strings.Trim(strings.ReplaceAll(words[0], "!", ""), ")"); name != "" {
			op.Returns = append(op.Returns, name)
		}
	}
	if op.destinations == nil && len(op.Params) > 0 && op.Params[0].Written && (op.Returns == nil || strings.Contains(parts[4], "!")) {
		op.destinations = []int{0}
	}
	op.bindRule()
	op.bindCaution()
	return op, nil
}

// declarations splits a list of parameters or results into words, with "!" for an alias that is written.
func declarations(list string) (split [][]string) {
	list = aliasPattern.ReplaceAllStringFunc(defaultPattern.ReplaceAllString(list, ""), func(alias string) string {
		return strings.Repeat("!", strings.Count(alias, "!"))
	})
	for _, declaration := range strings.Split(list, ",") {
		if words := strings.Fields(declaration); len(words) > 0 {
			split = append(split, words)
		}
	}
	return split
}

// Family returns the name that an op shares with its in-place and out= forms.
func (op *Op) Family() string {
	if strings.HasSuffix(op.Name, "__") {
		return op.Name
	}
	return strings.TrimSuffix(op.Name, "_")
}

// IsGraph reports whether the op stands for a graph that torch.compile has traced.
func (op *Op) IsGraph() bool { return op.Name == "torchtpu::graph" }

// ReturnsList reports whether the op's one result is a list of tensors.
func (op *Op) ReturnsList() bool { return len(op.Returns) == 1 && op.Returns[0] == "Tensor[]" }

func (op *Op) position(name string) int {
	for i := range op.Params {
		if op.Params[i].Name == name {
			return i
		}
	}
	return -1
}

// Destination returns the argument that takes the result at index, if there is one.
func (op *Op) Destination(index int) *Place {
	if index >= len(op.destinations) {
		return nil
	}
	return &Place{op.destinations[index], -1}
}

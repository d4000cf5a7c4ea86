package hlo

import (
	"fmt"
	"slices"
	"strconv"
)

// Attribute is a named constant of an instruction.
type Attribute struct {
	name string
	kind attributeKind
	ints []int
	// text holds a string, or the name and the case of an enum.
	text string
}

type attributeKind uint8

const (
	boolKind attributeKind = iota
	intKind
	intsKind
	// rowKind is a matrix of one row, as collectives take their replicas.
	rowKind
	textKind
	enumKind
)

func BoolAttribute(name string, value bool) Attribute {
	if value {
		return Attribute{name: name, kind: boolKind, ints: []int{1}}
	}
	return Attribute{name: name, kind: boolKind, ints: []int{0}}
}

func IntAttribute(name string, value int) Attribute {
	return Attribute{name: name, kind: intKind, ints: []int{value}}
}

func IntsAttribute(name string, values []int) Attribute {
	return Attribute{name: name, kind: intsKind, ints: values}
}

func TextAttribute(name, value string) Attribute {
	return Attribute{name: name, kind: textKind, text: value}
}

func rowAttribute(name string, values []int) Attribute {
	return Attribute{name: name, kind: rowKind, ints: values}
}

func enumAttribute(name, enum, value string) Attribute {
	return Attribute{name: name, kind: enumKind, text: enum + " " + value}
}

// String returns the attribute in MLIR's syntax.
func (a Attribute) String() string {
	var value string
	switch a.kind {
	case boolKind:
		value = strconv.FormatBool(a.ints[0] != 0)
	case intKind:
		value = fmt.Sprintf("%d : i64", a.ints[0])
	case intsKind:
		value = array(a.ints)
	case rowKind:
		value = fmt.Sprintf("dense<[%s]> : tensor<1x%dxi64>", bracketed(a.ints), len(a.ints))
	case textKind:
		value = quoted(a.text)
	case enumKind:
		value = "#stablehlo<" + a.text + ">"
	}
	return a.name + " = " + value
}

// Attributes are those of one instruction. Asking for one that is absent, or of another type, panics.
type Attributes []Attribute

func (all Attributes) Has(name string) bool {
	return slices.ContainsFunc(all, func(a Attribute) bool { return a.name == name })
}

func (all Attributes) find(name string, kind attributeKind) Attribute {
	for _, a := range all {
		if a.name == name && a.kind == kind {
			return a
		}
	}
	panic(fmt.Sprintf("hlo: {%v} has no attribute %s of that type", all, name))
}

func (all Attributes) Bool(name string) bool   { return all.find(name, boolKind).ints[0] != 0 }
func (all Attributes) Int(name string) int     { return all.find(name, intKind).ints[0] }
func (all Attributes) Ints(name string) []int  { return slices.Clone(all.find(name, intsKind).ints) }
func (all Attributes) Text(name string) string { return all.find(name, textKind).text }
func (all Attributes) String() string          { return join(all, Attribute.String) }

package main

import (
	"cmp"
	"fmt"
	"path"
	"reflect"
	"strings"
)

// protocol is what commands.go declares, in Python's terms.
type protocol struct {
	// Commands holds the names of each command's arguments.
	Commands map[string][]string `json:"commands"`
	// Classes holds the annotation of each field of a record, and the value of each member of an enum.
	Classes map[string]map[string]any `json:"classes"`
}

func describeProtocol() (protocol, error) {
	p := protocol{map[string][]string{}, map[string]map[string]any{}}
	for name, c := range commands {
		parameters := c.function.Type().NumIn()
		if c.takesSession {
			parameters--
		}
		if parameters != len(c.arguments) {
			return p, fmt.Errorf("the command %q names %v, but its function is a %v", name, c.arguments, c.function.Type())
		}
		p.Commands[name] = append([]string{}, c.arguments...)
	}
	for class, members := range enums {
		p.Classes[class] = members
	}
	for class, record := range records {
		p.Classes[class] = map[string]any{}
		for _, field := range reflect.VisibleFields(reflect.TypeOf(record)) {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if field.IsExported() && !field.Anonymous && name != "-" {
				p.Classes[class][cmp.Or(name, field.Name)] = annotation(field.Type)
			}
		}
	}
	return p, nil
}

// annotation returns the Python type of a Go type's JSON.
func annotation(t reflect.Type) string {
	for class, record := range records {
		if reflect.TypeOf(record) == t {
			return path.Ext(class)[1:]
		}
	}
	switch t.Kind() {
	case reflect.Bool:
		return "bool"
	case reflect.Float32, reflect.Float64:
		return "float"
	case reflect.String:
		return "str"
	case reflect.Pointer:
		return annotation(t.Elem())
	case reflect.Slice, reflect.Array:
		return "list[" + annotation(t.Elem()) + "]"
	case reflect.Map:
		return "dict[str, " + annotation(t.Elem()) + "]"
	case reflect.Struct:
		return "dict[str, Any]"
	case reflect.Interface:
		return "Any"
	}
	return "int"
}

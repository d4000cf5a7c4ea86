package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"torchtpu-go/internal/fault"
)

// command is a Go function that Python calls with named arguments.
type command struct {
	function     reflect.Value
	takesSession bool
	arguments    []string
}

// define names a function's parameters. A first parameter that is the session has no name. The
// function may return a result, an error, or both.
func define(function any, arguments ...string) command {
	t := reflect.TypeOf(function)
	return command{reflect.ValueOf(function), t.NumIn() > 0 && t.In(0) == reflect.TypeOf(current), arguments}
}

// answer returns {"result": ...} or {"error": "..."}.
func answer(request []byte) []byte {
	result, err := run(request)
	reply := map[string]any{"result": result}
	if err != nil {
		reply = map[string]any{"error": err.Error()}
	}
	text, _ := json.Marshal(reply)
	return text
}

func run(text []byte) (result any, err error) {
	defer fault.Recover(&err)
	var request struct {
		Name      string                     `json:"name"`
		Arguments map[string]json.RawMessage `json:"arguments"`
	}
	if err := json.Unmarshal(text, &request); err != nil {
		return nil, err
	}
	// This one is outside the table, since it describes the table.
	if request.Name == "protocol" {
		return describeProtocol()
	}
	c, known := commands[request.Name]
	if !known {
		return nil, fmt.Errorf("unknown command %q", request.Name)
	}
	inputs, err := c.decode(request.Arguments)
	if err != nil {
		return nil, fmt.Errorf("the command %q was not understood: %w", request.Name, err)
	}
	for i, output := range c.function.Call(inputs) {
		if c.function.Type().Out(i) == reflect.TypeFor[error]() {
			err, _ = output.Interface().(error)
		} else {
			result = output.Interface()
		}
	}
	return result, err
}

// decode refuses any name that the command does not declare, however deep it lies.
func (c command) decode(arguments map[string]json.RawMessage) (inputs []reflect.Value, err error) {
	if given := slices.Sorted(maps.Keys(arguments)); !slices.Equal(given, slices.Sorted(slices.Values(c.arguments))) {
		return nil, fmt.Errorf("it takes %v, but got %v", c.arguments, given)
	}
	if c.takesSession {
		inputs = append(inputs, reflect.ValueOf(current))
	}
	for _, name := range c.arguments {
		input, decoder := reflect.New(c.function.Type().In(len(inputs))), json.NewDecoder(bytes.NewReader(arguments[name]))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(input.Interface()); err != nil {
			return nil, fmt.Errorf("in %s: %w", name, err)
		}
		inputs = append(inputs, input.Elem())
	}
	return inputs, nil
}

package jax

import (
	"path/filepath"
	"strings"
	"testing"
)

func TestOnlyAnEqualRequestIsAnsweredFromMemory(t *testing.T) {
	e := ExporterFor([]string{"sh", "-c", `while read line; do n=$((n+1)); echo "{\"module\": \"$n\"}"; done`})
	var got string
	for _, request := range []Request{
		{Function: "f"}, {Function: "f", Platform: "tpu"}, {Function: "f"}, {Function: "f", Options: map[string]any{"a": true}},
		{Function: "f", Arguments: []Array{{"float32", []int{2}}}}, {Function: "f", Platform: "tpu"},
	} {
		module, err := e.Export(request)
		if err != nil {
			t.Fatal(err)
		}
		got += module
	}
	if got != "121342" {
		t.Errorf("the modules were %s", got)
	}
}

func TestAFailureIsReportedAndNotRemembered(t *testing.T) {
	// The first process dies. The second refuses once, and then answers.
	const script = `[ -e "$0" ] || { touch "$0"; printf 'Traceback\nImportError: absl\n' >&2; exit 1; }
		read line; echo '{"error": "too wide"}'; read line; echo '{"module": "main"}'`
	e := ExporterFor([]string{"sh", "-c", script, filepath.Join(t.TempDir(), "started")})
	request := Request{Function: "f", Platform: "tpu"}
	for _, want := range []string{"gave no answer: ImportError: absl", "could not export f for tpu: too wide"} {
		if _, err := e.Export(request); err == nil || !strings.HasSuffix(err.Error(), want) {
			t.Errorf("got %v, not %q", err, want)
		}
	}
	if module, err := e.Export(request); module != "main" || err != nil {
		t.Errorf("got %q and %v", module, err)
	}
}

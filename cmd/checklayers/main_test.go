package main

import (
	"strings"
	"testing"
)

func TestOnlyImportsThatPointDownPass(t *testing.T) {
	for line, want := range map[string]string{
		"@internal/tape fmt @internal/hlo @internal/fault":          "",
		"@internal/aten/rules @internal/aten @internal/aten/linalg": "",
		"@internal/hlo @internal/tape":                              "internal/hlo imports internal/tape, which is not in a lower layer",
		"@internal/aten @internal/aten/rules":                       "internal/aten imports internal/aten/rules, which is not in a lower layer",
		"@internal/tensor @internal/collective":                     "internal/tensor imports internal/collective, which is not in a lower layer",
		"@cmd/listrules @internal/backendtest":                      "cmd/listrules imports internal/backendtest, which is not in a lower layer",
		"@internal/novel @internal/fault":                           "internal/novel is in no layer",
		"@internal/hlo/text":                                        "internal/hlo/text is in no layer",
	} {
		if got := strings.Join(violations(strings.ReplaceAll(line, "@", module)), "\n"); got != want {
			t.Errorf("%s gave %q", line, got)
		}
	}
}

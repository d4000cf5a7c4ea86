package host

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"
)

func (h Host) setting(name string) string { return strings.TrimSpace(h.Environment[name]) }

// Keyword reads a variable that takes one of choices, the first of which is its default.
func (h Host) Keyword(name string, choices ...string) (string, error) {
	value := strings.ToLower(strings.TrimSpace(h.Environment[name]))
	if value == "" {
		return choices[0], nil
	}
	if !slices.Contains(choices, value) {
		return "", fmt.Errorf("%s=%q is not understood: set it to one of %s", name, h.Environment[name], strings.Join(choices, ", "))
	}
	return value, nil
}

// Switch reads a variable that is on or off.
func (h Host) Switch(name string, fallback bool) (bool, error) {
	if h.setting(name) == "" {
		return fallback, nil
	}
	value, err := h.Keyword(name, "1", "true", "0", "false")
	return value == "1" || value == "true", err
}

// Size reads a variable such as "512MiB".
func (h Host) Size(name string, fallback int) (int, error) {
	if h.setting(name) == "" {
		return fallback, nil
	}
	bytes, err := humanize.ParseBytes(h.setting(name))
	if err != nil {
		return 0, fmt.Errorf("%s=%q is not understood: set it to a size such as 512MiB or 16 GB", name, h.setting(name))
	}
	return int(min(bytes, math.MaxInt64)), nil
}

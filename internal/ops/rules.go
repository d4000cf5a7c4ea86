package ops

// The rules register themselves with package aten, which binds them to each op that it parses.
import _ "torchtpu-go/internal/aten/rules"

// Package rules holds one rule for each ATen op that Go serves, in a file for each family of ops. A rule
// builds the IR of its op with the toolkit of package aten, and should read like the op's formula:
//
//	aten.Unary("silu", aten.OnInexact, func(x hlo.Value) hlo.Value { return x.Mul(x.Logistic()) })
//
// The package exports nothing. Its files register their rules as they are initialised, so a program
// that needs the rules imports it for that effect alone.
//
// A file without an init function holds helpers that several families share.
package rules

package ops

import "torchtpu-go/internal/aten"

// Two ops call a function that Python holds, and name it by a number: a segment of a compiled graph, and a JAX export.
// Their kernels may be thousands of times the size of a rule's, so a limit on the count of kernels would not do. They are
// dropped with their function instead.

// functionOf returns the number of the function that a call names, or zero if it names none.
func functionOf(args aten.Args) int {
	switch {
	case args.Op.IsGraph():
		return args.Get("id").Int
	case args.Op.Name == "torchtpu::exported":
		return args.Get("number").Int
	}
	return 0
}

// DropFunction frees all that was built from a function that will not be called again.
func (d *Dispatcher) DropFunction(number int) {
	aten.DropExported(number)
	d.lowerings.DeleteFunc(func(l lowering) bool { return l.function == number })
	for _, c := range d.calls.byKey {
		if functionOf(c.args) == number {
			c.lowerings = nil
		}
	}
}

package collective

import (
	"fmt"
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/kernel"
)

// Call is one of torch.distributed's calls. A side with a chunk for each rank has either that many
// tensors, or one that holds them all. A side that this rank does not use has none.
type Call struct {
	// Name is the function's, such as "all_reduce".
	Name      string
	Reduction Reduction
	// Peer is the root, or the other end of a send.
	Peer int
	// Width is the elements in the largest chunk of any rank, where only the ranks together know it.
	Width           int
	Inputs, Outputs []hlo.Type
}

// Lowered holds a call's kernels. Pack takes the inputs that have elements, and Unpack gives such
// outputs. Either is nil if it has nothing to do, and all are if no rank has any elements.
type Lowered struct {
	Pack, Exchange, Unpack *kernel.Kernel
	// IsSymmetric says that Pack and Unpack are the same on every rank too.
	IsSymmetric bool
}

// Matches compares two lowerings without relying on any key.
func (l Lowered) Matches(other Lowered) bool {
	return l.IsSymmetric == other.IsSymmetric && l.Pack.Matches(other.Pack) && l.Exchange.Matches(other.Exchange) && l.Unpack.Matches(other.Unpack)
}

// function says how one of torch.distributed's uses a primitive, and which of its sides have a chunk for each rank.
type function struct {
	name                                        string
	primitive                                   Primitive
	splitsInput, splitsOutput, hasPeer, reduces bool
}

var functions = [...]function{
	abi.DistAllReduce:     {name: "all_reduce", primitive: AllReduce, reduces: true},
	abi.DistBarrier:       {name: "barrier", primitive: AllReduce, reduces: true},
	abi.DistReduce:        {name: "reduce", primitive: AllReduce, reduces: true, hasPeer: true},
	abi.DistBroadcast:     {name: "broadcast", primitive: Broadcast, hasPeer: true},
	abi.DistAllGather:     {name: "all_gather", primitive: AllGather, splitsOutput: true},
	abi.DistGather:        {name: "gather", primitive: AllGather, splitsOutput: true, hasPeer: true},
	abi.DistReduceScatter: {name: "reduce_scatter", primitive: ReduceScatter, splitsInput: true, reduces: true},
	abi.DistAllToAll:      {name: "all_to_all", primitive: AllToAll, splitsInput: true, splitsOutput: true},
	abi.DistScatter:       {name: "scatter", primitive: AllToAll, splitsInput: true, hasPeer: true},
	abi.DistSend:          {name: "send", primitive: Send, hasPeer: true},
	abi.DistRecv:          {name: "recv", primitive: Receive, hasPeer: true},
}

// NameOf returns the name of a function that the shim gives by its number.
func NameOf(number int) string { return functions[number].name }

func (c *Call) require(ok bool, format string, args ...any) {
	if !ok {
		panic(fault.New(fault.Value, "%s: %s", c.Name, fmt.Sprintf(format, args...)))
	}
}

// chunks returns the elements in each chunk of a side.
func (c *Call) chunks(side []hlo.Type, isSplit bool, ranks int) (sizes []int) {
	for _, t := range side {
		sizes = append(sizes, t.Elements())
	}
	if isSplit && len(side) == 1 {
		c.require(sizes[0]%ranks == 0, "a tensor of size %v cannot be divided among %d ranks", side[0].Dims, ranks)
		return hlo.Repeat(sizes[0]/ranks, ranks)
	}
	c.require(len(side) <= 1 || isSplit && len(side) == ranks, "it got %d tensors for %d ranks", len(side), ranks)
	return sizes
}

// check returns the dtype, the elements in the largest chunk, and whether all chunks have that many.
func (g *Group) check(c *Call, f function) (dtype hlo.DType, width int, isEven bool) {
	all := slices.Concat(c.Inputs, c.Outputs)
	dtype = all[0].DType
	c.require(!slices.ContainsFunc(all, func(t hlo.Type) bool { return t.DType != dtype }), "its tensors must have one dtype, but are %v", all)
	c.require(!f.reduces || c.Reduction <= Xor && c.Reduction.accepts(dtype), "ReduceOp.%v cannot be used on %v", c.Reduction, dtype)
	c.require(!f.hasPeer || c.Peer >= 0 && c.Peer < g.Size, "there is no rank %d in a group of %d", c.Peer, g.Size)
	c.require(f.primitive < Send || c.Peer != g.Rank, "rank %d cannot be its own peer", g.Rank)
	in, out := c.chunks(c.Inputs, f.splitsInput, g.Size), c.chunks(c.Outputs, f.splitsOutput, g.Size)
	if in != nil && out != nil {
		sent, received := in[min(g.Rank, len(in)-1)], out[min(g.Rank, len(out)-1)]
		c.require(sent == received, "this rank's chunk has %d elements in the input, but %d in the output", sent, received)
	}
	sizes := slices.Concat(in, out)
	width = max(slices.Max(sizes), c.Width)
	isEven = slices.Min(sizes) == width
	c.require(isEven || !f.hasPeer, "its tensors must have one size, but are %v", all)
	return dtype, width, isEven
}

// Lower builds a call's kernels. It panics with a *fault.Error if the arguments do not fit.
func (g *Group) Lower(c *Call) (l Lowered) {
	f := functions[slices.IndexFunc(functions[:], func(f function) bool { return f.name == c.Name })]
	dtype, width, isEven := g.check(c, f)
	if width == 0 {
		return l
	}
	e := &exchange{Group: g, name: c.Name, primitive: f.primitive}
	if f.primitive >= Broadcast {
		e.argument = c.Peer
	}
	combinesHere := f.reduces && !c.Reduction.isNative(dtype)
	if combinesHere {
		e.primitive = map[Primitive]Primitive{AllReduce: AllGather, ReduceScatter: AllToAll}[f.primitive]
	} else if f.reduces && c.Reduction != Average {
		e.argument = int(c.Reduction)
	}
	// Ranks may give one chunk different shapes, so its own is kept only for a whole pair of tensors.
	chunk, stacked := hlo.Type{DType: dtype, Dims: []int{width}}, hlo.Type{DType: dtype, Dims: []int{g.Size, width}}
	e.from, e.to = chunk, chunk
	if f.splitsInput {
		e.from = stacked
	}
	if e.primitive == AllGather || e.primitive == AllToAll {
		e.to = stacked
	}
	l.IsSymmetric = isEven && c.Width == 0 && (!f.hasPeer || f.primitive == Broadcast)
	keepsShapes := l.IsSymmetric && len(c.Inputs) == 1 && len(c.Outputs) == 1 && !combinesHere
	if keepsShapes {
		e.from, e.to = c.Inputs[0], c.Outputs[0]
	} else {
		l.Pack = c.pack(e.from, width)
	}
	if len(c.Outputs) > 0 && (!keepsShapes || f.reduces && c.Reduction == Average) {
		l.Unpack = c.unpack(e.to, func(x hlo.Value) hlo.Value {
			if combinesHere {
				x = c.Reduction.overRows(x)
			}
			if c.Name == "scatter" {
				return x.At(0, c.Peer)
			}
			if f.reduces && c.Reduction == Average {
				return x.Div(g.Size)
			}
			return x
		})
	}
	l.Exchange = e.kernel()
	return l
}

func (c *Call) pack(to hlo.Type, width int) *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: c.Name}}
	var rows []hlo.Value
	for _, t := range c.Inputs {
		if t.Elements() == 0 {
			rows = append(rows, b.Zeros(t.DType, width))
		} else {
			rows = append(rows, b.Input(kernel.Operand, t).Flatten().Resize([]int{max(width, t.Elements())}))
		}
	}
	packed := b.Zeros(to.DType, to.Dims...)
	if rows != nil {
		packed = hlo.Concat(0, rows...).Resize([]int{to.Elements()}).Reshape(to.Dims...)
	}
	return b.Kernel(packed)
}

func (c *Call) unpack(from hlo.Type, finish func(hlo.Value) hlo.Value) *kernel.Kernel {
	b := kernel.Builder{Label: kernel.Label{Name: c.Name}}
	x := finish(b.Input(kernel.Operand, from))
	var outputs []hlo.Value
	for i, t := range c.Outputs {
		chunk := x
		if len(c.Outputs) > 1 {
			chunk = x.At(0, i)
		}
		if chunk.Type().Elements() != t.Elements() {
			chunk = chunk.Flatten().Narrow(0, 0, t.Elements())
		}
		if t.Elements() > 0 {
			outputs = append(outputs, chunk.Reshape(t.Dims...))
		}
	}
	return b.Kernel(outputs...)
}

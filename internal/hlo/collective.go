package hlo

import "slices"

// A collective spans all the replicas of its program. None has a padding rule: ranks pad differently.
var (
	allReduceOp     = &primitive{name: "stablehlo.all_reduce"}
	allGatherOp     = &primitive{name: "stablehlo.all_gather"}
	reduceScatterOp = &primitive{name: "stablehlo.reduce_scatter"}
	allToAllOp      = &primitive{name: "stablehlo.all_to_all"}
	permuteOp       = &primitive{name: "stablehlo.collective_permute"}
	replicaOp       = &primitive{name: "stablehlo.replica_id"}
)

func replicaGroup(replicas int) Attribute { return rowAttribute("replica_groups", Range(0, replicas)) }

// Replica returns the Uint32 index of the replica that is running.
func (b *Builder) Replica() Value { return b.emit(instr{prim: replicaOp, typ: Type{DType: Uint32}}) }

// AllReduce combines the x of all replicas.
func (x Value) AllReduce(replicas int, combine Combiner) Value {
	return x.b.emit(instr{prim: allReduceOp, typ: x.Type(), attributes: Attributes{replicaGroup(replicas)}, regions: x.b.combiner([]Value{x}, combine)}, x)
}

// AllGather stacks the x of all replicas along a new first dimension.
func (x Value) AllGather(replicas int) Value {
	stacked := Type{x.DType(), slices.Concat([]int{replicas}, x.Dims())}
	return x.b.emit(instr{prim: allGatherOp, typ: stacked, attributes: Attributes{IntAttribute("all_gather_dim", 0), replicaGroup(replicas)}}, x.Unsqueeze(0))
}

// ReduceScatter gives replica i the combination of every replica's row i.
func (x Value) ReduceScatter(combine Combiner) Value {
	return x.b.emit(instr{
		prim: reduceScatterOp, typ: Type{x.DType(), With(x.Dims(), 0, 1)},
		attributes: Attributes{IntAttribute("scatter_dimension", 0), replicaGroup(x.Dim(0))}, regions: x.b.combiner([]Value{x}, combine),
	}, x).Squeeze(0)
}

// AllToAll gives replica i every replica's row i.
func (x Value) AllToAll() Value {
	attributes := Attributes{
		IntAttribute("split_dimension", 0), IntAttribute("concat_dimension", 0), IntAttribute("split_count", x.Dim(0)), replicaGroup(x.Dim(0)),
	}
	return x.b.emit(instr{prim: allToAllOp, typ: x.Type(), attributes: attributes}, x)
}

// SendToSecond gives the second of two replicas the first one's x, and the first zeros.
func (x Value) SendToSecond() Value {
	return x.b.emit(instr{prim: permuteOp, typ: x.Type(), attributes: Attributes{rowAttribute("source_target_pairs", []int{0, 1})}}, x)
}

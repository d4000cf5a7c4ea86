package hlo

import (
	"fmt"
	"slices"
)

// A collective spans all the replicas of its program. None has a padding rule: ranks pad differently.
var (
	allReduceOp     = &primitive{name: "stablehlo.all_reduce", attributes: verbatim}
	allGatherOp     = &primitive{name: "stablehlo.all_gather", attributes: verbatim}
	reduceScatterOp = &primitive{name: "stablehlo.reduce_scatter", attributes: verbatim}
	allToAllOp      = &primitive{name: "stablehlo.all_to_all", attributes: verbatim}
	permuteOp       = &primitive{name: "stablehlo.collective_permute", attributes: verbatim}
	replicaOp       = &primitive{name: "stablehlo.replica_id"}
)

func replicaGroup(replicas int) string {
	return fmt.Sprintf("replica_groups = dense<[%s]> : tensor<1x%dxi64>", bracketed(Range(0, replicas)), replicas)
}

// Replica returns the Uint32 index of the replica that is running.
func (b *Builder) Replica() Value { return b.emit(instr{prim: replicaOp, typ: Type{DType: Uint32}}) }

// AllReduce combines the x of all replicas.
func (x Value) AllReduce(replicas int, combine Combiner) Value {
	return x.b.emit(instr{prim: allReduceOp, typ: x.Type(), text: replicaGroup(replicas), regions: x.b.combiner([]Value{x}, combine)}, x)
}

// AllGather stacks the x of all replicas along a new first dimension.
func (x Value) AllGather(replicas int) Value {
	stacked := Type{x.DType(), slices.Concat([]int{replicas}, x.Dims())}
	return x.b.emit(instr{prim: allGatherOp, typ: stacked, text: "all_gather_dim = 0 : i64, " + replicaGroup(replicas)}, x.Unsqueeze(0))
}

// ReduceScatter gives replica i the combination of every replica's row i.
func (x Value) ReduceScatter(combine Combiner) Value {
	return x.b.emit(instr{
		prim: reduceScatterOp, typ: Type{x.DType(), With(x.Dims(), 0, 1)},
		text: "scatter_dimension = 0 : i64, " + replicaGroup(x.Dim(0)), regions: x.b.combiner([]Value{x}, combine),
	}, x).Squeeze(0)
}

// AllToAll gives replica i every replica's row i.
func (x Value) AllToAll() Value {
	text := fmt.Sprintf("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = %d : i64, %s", x.Dim(0), replicaGroup(x.Dim(0)))
	return x.b.emit(instr{prim: allToAllOp, typ: x.Type(), text: text}, x)
}

// SendToSecond gives the second of two replicas the first one's x, and the first zeros.
func (x Value) SendToSecond() Value {
	return x.b.emit(instr{prim: permuteOp, typ: x.Type(), text: "source_target_pairs = dense<[[0, 1]]> : tensor<1x2xi64>"}, x)
}

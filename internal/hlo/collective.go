package hlo

// A collective spans all the replicas of its program. None has a padding rule: ranks pad differently.
var (
	allReduceOp     = &primitive{name: "stablehlo.all_reduce"}
	allGatherOp     = &primitive{name: "stablehlo.all_gather"}
	reduceScatterOp = &primitive{name: "stablehlo.reduce_scatter"}
	allToAllOp      = &primitive{name: "stablehlo.all_to_all"}
	permuteOp       = &primitive{name: "stablehlo.collective_permute"}
	replicaOp       = &primitive{name: "stablehlo.replica_id"}
)

// Replicas holds the replica of each rank of a group.
type Replicas []int

func (r Replicas) attribute() Attribute { return rowAttribute("replica_groups", r) }

// Replica returns the Uint32 index of the replica that is running.
func (b *Builder) Replica() Value { return b.emit(instr{prim: replicaOp, typ: Type{DType: Uint32}}) }

// AllReduce combines the x of all ranks.
func (x Value) AllReduce(group Replicas, combine Combiner) Value {
	return x.b.emit(instr{prim: allReduceOp, typ: x.Type(), attributes: Attributes{group.attribute()}, regions: x.b.combiner([]Value{x}, combine)}, x)
}

// AllGather joins the x of all ranks along its first dimension.
func (x Value) AllGather(group Replicas) Value {
	joined := Type{x.DType(), With(x.Dims(), 0, len(group)*x.Dim(0))}
	return x.b.emit(instr{prim: allGatherOp, typ: joined, attributes: Attributes{IntAttribute("all_gather_dim", 0), group.attribute()}}, x)
}

// ReduceScatter combines the x of all ranks, and divides the result among them along its first dimension.
func (x Value) ReduceScatter(group Replicas, combine Combiner) Value {
	return x.b.emit(instr{
		prim: reduceScatterOp, typ: Type{x.DType(), With(x.Dims(), 0, x.Dim(0)/len(group))},
		attributes: Attributes{IntAttribute("scatter_dimension", 0), group.attribute()}, regions: x.b.combiner([]Value{x}, combine),
	}, x)
}

// AllToAll gives rank i every rank's row i.
func (x Value) AllToAll(group Replicas) Value {
	attributes := Attributes{
		IntAttribute("split_dimension", 0), IntAttribute("concat_dimension", 0), IntAttribute("split_count", len(group)), group.attribute(),
	}
	return x.b.emit(instr{prim: allToAllOp, typ: x.Type(), attributes: attributes}, x)
}

// SendToSecond gives the second of two ranks the first one's x, and the first zeros.
func (x Value) SendToSecond(pair Replicas) Value {
	return x.b.emit(instr{prim: permuteOp, typ: x.Type(), attributes: Attributes{rowAttribute("source_target_pairs", pair)}}, x)
}

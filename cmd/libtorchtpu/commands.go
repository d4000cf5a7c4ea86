package main

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/jax"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/schedule/padding"
	"torchtpu-go/internal/segment"
	"torchtpu-go/internal/session"
	"torchtpu-go/internal/stream"
	"torchtpu-go/internal/target/platforms"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// This file declares all that Python and Go say to each other in JSON. The build holds Python's
// source to it, by check_protocol.py.

// commands holds the calls from Python. None of them is on the path of an op.
var commands = map[string]command{
	"header":          define(func() string { return abi.Header }),
	"choose_backend":  define(chooseBackend, "host"),
	"chip":            define(chipOf, "host", "topology"),
	"job_environment": define(host.Host.JobEnvironment, "host", "nodes", "per_node"),
	"cache":           define(upkeep, "host", "action"),
	"arrange_by_host": define(tpus.ArrangeByHost, "places", "hosts", "shape"),
	"arrange_mesh":    define(tpus.Arrange, "places", "shape"),
	"page_shape":      define(tpu.PageShape, "heads", "width", "size"),
	"misfits":         define(misfits, "host"),
	"rules":           define(aten.RuleNames),

	"start": define(start, "host"),
	"drain": define((*session.Session).Drain),

	"eager_mode":          define((*session.Session).EagerModeOf, "thread"),
	"begin_block":         define((*session.Session).BeginBlock, "thread", "choices", "private"),
	"end_block":           define((*session.Session).EndBlock, "id"),
	"set_eager_mode":      define((*session.Session).SetEagerMode, "thread", "eager_mode"),
	"sync_debug_mode":     define((*session.Session).SyncDebugMode),
	"set_sync_debug_mode": define((*session.Session).SetSyncDebugMode, "mode"),
	"cap_memory":          define((*session.Session).CapMemory, "device", "fraction"),
	"largest_tensors":     define((*session.Session).LargestTensors, "device", "lines"),
	"history":             define((*session.Session).History),
	"reset_history":       define((*session.Session).ResetHistory),
	"mark_region":         define((*session.Session).MarkRegion, "device", "on"),
	"mark_graph":          define((*session.Session).MarkGraph, "device", "on"),

	"await_builds":     define((*session.Session).AwaitBuilds),
	"stats":            define((*session.Session).Stats),
	"reset_stats":      define((*session.Session).ResetStats),
	"swap_timeline":    define((*session.Session).SwapTimeline, "on"),
	"begin_report":     define((*session.Session).BeginReport),
	"end_report":       define((*session.Session).EndReport, "id"),
	"begin_collecting": define((*session.Session).BeginCollecting),
	"end_collecting":   define((*session.Session).EndCollecting, "id", "platform"),

	"add_exported":    define(aten.AddExported, "number", "exported"),
	"drop_function":   define((*session.Session).DropFunction, "number"),
	"group_nodes":     define(segment.Group, "nodes", "needed"),
	"set_trace_scope": define((*session.Session).SetTraceScope, "trace", "scope"),
	"load_graph":      define((*session.Session).LoadGraph, "key"),
	"store_graph":     define((*session.Session).StoreGraph, "key", "payload"),

	"compile_for":   define(compileFor, "topology", "programs"),
	"stablehlo_for": define(plan.Program.TextFor, "program", "tpu"),
	"check_for":     define(plan.Program.CheckFor, "program", "tpu"),
	"estimate":      define((*session.Session).Estimate, "topology", "programs"),
	"prepare_plan":  define(plan.NewRequest, "host", "tpus", "prices", "estimator"),
	"begin_plan":    define((*session.Session).BeginPlan),
	"end_plan":      define((*session.Session).EndPlan, "request", "script"),
	"poll_plan":     define((*session.Session).PollPlan),
	"plan_server":   define(planServer, "host", "request", "server"),
	"present_plans": define(presentPlans, "host", "request", "reports"),
}

// records gives the Go type that each of these classes of the Python package stands for.
var records = map[string]any{
	"_messages.Backend":        backend{},
	"_messages.CacheSummary":   cache.Summary{},
	"_messages.Chip":           jax.Chip{},
	"_messages.Choices":        session.Choices{},
	"_messages.Description":    session.Description{},
	"_messages.Explanation":    session.Explanation{},
	"_messages.Verdict":        explain.Verdict{},
	"_messages.Event":          explain.Event{},
	"_messages.Exported":       aten.Exported{},
	"_messages.Host":           host.Host{},
	"_messages.NodeFacts":      segment.Node{},
	"_messages.Part":           segment.Part{},
	"_messages.Candidate":      plan.Candidate{},
	"_messages.PlanRequest":    plan.Request{},
	"_messages.Presentation":   plan.Presentation{},
	"_messages.PlanStatus":     session.PlanStatus{},
	"_messages.Properties":     session.Properties{},
	"_messages.Server":         plan.Server{},
	"_messages.Script":         plan.Script{},
	"_messages.Interval":       stream.Interval{},
	"_messages.World":          host.World{},
	"tpu.programs.Estimate":    plan.Estimate{},
	"tpu.programs.Program":     plan.Program{},
	"tpu.programs.ProgramCost": plan.Cost{},
}

// enums gives the members of each of these enums of the Python package.
var enums = map[string]map[string]any{
	"tpu.eager.EagerMode": {
		"DEFER_AND_FUSE": session.DeferAndFuse, "DEFER_NEVER": session.DeferNever, "DEFER_NEVER_AND_LAUNCH_BLOCKING": session.Blocking,
	},
	"tpu.numerics.Precision": {"DEFAULT": hlo.Default, "HIGH": hlo.High, "HIGHEST": hlo.Highest},
	"tpu.shapes.Padding":     {"AUTO": padding.Auto, "OFF": padding.Off, "POISON": padding.Poison, "FORCE": padding.Force},
}

type backend struct {
	Name     string `json:"name"`
	Reason   string `json:"reason"`
	IsOnHost bool   `json:"is_on_host"`
}

func chooseBackend(machine host.Host) (backend, error) {
	name, err := machine.ChooseBackend()
	return backend{name, machine.ReasonFor(name), platforms.TargetOf(name).IsOnHost}, err
}

// chipOf returns the TPU that JAX's functions are exported for: that of a topology, if one is given, and else the host's.
func chipOf(machine host.Host, topology string) (jax.Chip, error) {
	if topology == "" {
		return jax.ChipOf(machine.Chip()), nil
	}
	slice, err := tpus.Parse(topology)
	if err != nil {
		return jax.Chip{}, err
	}
	return jax.ChipOf(slice.Generation), nil
}

func misfits(machine host.Host) ([]string, error) {
	backend, err := machine.ChooseBackend()
	if err != nil {
		return nil, err
	}
	plugin, err := machine.LoadPlugin(backend)
	if err != nil {
		return nil, err
	}
	return plugin.Misfits(), nil
}

// upkeep needs no backend.
func upkeep(machine host.Host, action string) (any, error) {
	disk, err := machine.Disk()
	if disk == nil || err != nil {
		return nil, err
	}
	return map[string]func() (cache.Summary, error){
		"show": disk.Describe, "verify": disk.Verify, "prune": disk.Prune, "clear": disk.Clear,
	}[action]()
}

func start(machine host.Host) (session.Description, error) {
	machine.World.Store = store
	started, err := session.Start(machine)
	if err != nil {
		return session.Description{}, err
	}
	current = started
	return current.Describe(), nil
}

func compileFor(topology string, programs []plan.Program) (plan.Cost, error) {
	return current.CompileFor(topology, programs[0])
}

func planServer(_ host.Host, request plan.Request, server plan.Server) (plan.Presentation, error) {
	return request.PresentServer(server)
}

func presentPlans(_ host.Host, request plan.Request, reports []*plan.Report) (plan.Presentation, error) {
	return request.Present(reports)
}

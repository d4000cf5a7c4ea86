package main

import (
	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/device"
	"torchtpu-go/internal/dispatch"
	"torchtpu-go/internal/explain"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/segment"
	"torchtpu-go/internal/target/platforms"
	"torchtpu-go/internal/tpus"
)

// This file declares all that Python and Go say to each other in JSON. The build holds Python's
// source to it, by check_protocol.py.

// commands holds the calls from Python. None of them is on the path of an op.
var commands = map[string]command{
	"header":          define(func() string { return abi.Header }),
	"choose_backend":  define(chooseBackend, "host"),
	"job_environment": define(host.Host.JobEnvironment, "host", "nodes", "per_node"),
	"cache":           define(upkeep, "host", "action"),
	"arrange_by_host": define(tpus.ArrangeByHost, "places", "hosts", "shape"),
	"arrange_mesh":    define(tpus.Arrange, "places", "shape"),
	"misfits":         define(misfits, "host"),
	"rules":           define(aten.RuleNames),

	"start": define(start, "host"),
	"drain": define((*dispatch.Engine).Drain),

	"eager_mode":          define((*dispatch.Engine).EagerModeOf, "thread"),
	"begin_block":         define((*dispatch.Engine).BeginBlock, "thread", "choices", "private"),
	"end_block":           define((*dispatch.Engine).EndBlock, "id"),
	"set_eager_mode":      define((*dispatch.Engine).SetEagerMode, "thread", "eager_mode"),
	"sync_debug_mode":     define((*dispatch.Engine).SyncDebugMode),
	"set_sync_debug_mode": define((*dispatch.Engine).SetSyncDebugMode, "mode"),
	"forget_sizes":        define((*dispatch.Engine).ForgetSizes),
	"forget_novelty":      define((*dispatch.Engine).ForgetNovelty),
	"mark_region":         define((*dispatch.Engine).MarkRegion, "device", "on"),
	"mark_graph":          define((*dispatch.Engine).MarkGraph, "device", "on"),

	"await_builds":  define((*dispatch.Engine).AwaitBuilds),
	"stats":         define((*dispatch.Engine).Stats),
	"reset_stats":   define((*dispatch.Engine).ResetStats),
	"swap_timeline": define((*dispatch.Engine).SwapTimeline, "on"),
	"begin_report":  define((*dispatch.Engine).BeginReport),
	"end_report":    define((*dispatch.Engine).EndReport, "id"),
	"begin_capture": define((*dispatch.Engine).BeginCapture),
	"end_capture":   define(endCapture, "id"),

	"add_exported":    define(aten.AddExported, "number", "exported"),
	"drop_function":   define((*dispatch.Engine).DropFunction, "number"),
	"group_nodes":     define(segment.Group, "nodes", "needed"),
	"set_trace_scope": define((*dispatch.Engine).SetTraceScope, "trace", "scope"),
	"load_graph":      define((*dispatch.Engine).LoadGraph, "key"),
	"store_graph":     define((*dispatch.Engine).StoreGraph, "key", "payload"),

	"compile_for":   define(compileFor, "topology", "programs"),
	"stablehlo_for": define(plan.Program.TextFor, "program", "tpu"),
	"check_for":     define(plan.Program.CheckFor, "program", "tpu"),
	"estimate":      define((*dispatch.Engine).Estimate, "topology", "programs"),
	"prepare_plan":  define(plan.NewRequest, "host", "tpus", "prices", "estimator"),
	"begin_plan":    define((*dispatch.Engine).BeginPlan),
	"end_plan":      define((*dispatch.Engine).EndPlan, "request", "script"),
	"poll_plan":     define((*dispatch.Engine).PollPlan),
	"present_plans": define(presentPlans, "host", "request", "reports"),
}

// records gives the Go type that each of these classes of the Python package stands for.
var records = map[string]any{
	"_messages.Backend":        backend{},
	"_messages.CacheSummary":   cache.Summary{},
	"_messages.Choices":        dispatch.Choices{},
	"_messages.Description":    dispatch.Description{},
	"_messages.Event":          explain.Event{},
	"_messages.Exported":       aten.Exported{},
	"_messages.Host":           host.Host{},
	"_messages.NodeFacts":      segment.Node{},
	"_messages.Part":           segment.Part{},
	"_messages.Candidate":      plan.Candidate{},
	"_messages.PlanRequest":    plan.Request{},
	"_messages.Presentation":   plan.Presentation{},
	"_messages.PlanStatus":     dispatch.PlanStatus{},
	"_messages.Properties":     dispatch.Properties{},
	"_messages.Script":         plan.Script{},
	"_messages.Span":           device.Span{},
	"_messages.World":          host.World{},
	"tpu.programs.Estimate":    plan.Estimate{},
	"tpu.programs.Program":     plan.Program{},
	"tpu.programs.ProgramCost": plan.Cost{},
}

// enums gives the members of each of these enums of the Python package.
var enums = map[string]map[string]any{
	"tpu.eager.EagerMode": {
		"DEFER_AND_FUSE": dispatch.DeferAndFuse, "DEFER_NEVER": dispatch.DeferNever, "DEFER_NEVER_AND_LAUNCH_BLOCKING": dispatch.Blocking,
	},
	"tpu.numerics.Precision": {"DEFAULT": hlo.Default, "HIGH": hlo.High, "HIGHEST": hlo.Highest},
	"tpu.shapes.Padding":     {"AUTO": bucket.Auto, "OFF": bucket.Off, "POISON": bucket.Poison, "FORCE": bucket.Force},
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

// startedOn is the host as it was when the engine started, and so has the settings that its programs run with.
var startedOn host.Host

func start(machine host.Host) (dispatch.Description, error) {
	machine.World.Store = store
	started, err := dispatch.Start(machine)
	if err != nil {
		return dispatch.Description{}, err
	}
	engine, startedOn = started, machine
	return engine.Describe(), nil
}

func endCapture(id int) ([]plan.Program, error) { return engine.EndCapture(id).Programs(startedOn) }

func compileFor(topology string, programs []plan.Program) (plan.Cost, error) {
	return engine.CompileFor(topology, programs[0])
}

func presentPlans(_ host.Host, request plan.Request, reports []*plan.Report) (plan.Presentation, error) {
	return request.Present(reports)
}

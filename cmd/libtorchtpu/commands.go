package main

import (
	"encoding/json"
	"fmt"

	"torchtpu-go/internal/aten"
	"torchtpu-go/internal/bucket"
	"torchtpu-go/internal/cache"
	"torchtpu-go/internal/dispatch"
	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/tpus"
)

// command is a call from Python. None of them is on the path of an op.
type command struct {
	Name      string             `json:"name"`
	Host      host.Host          `json:"host"`
	Precision hlo.Precision      `json:"precision"`
	Topology  string             `json:"topology"`
	TPU       string             `json:"tpu"`
	Script    plan.Script        `json:"script"`
	Programs  []plan.Program     `json:"programs"`
	Padding   bucket.Mode        `json:"padding"`
	Dry       bool               `json:"dry"`
	Action    string             `json:"action"`
	Key       string             `json:"key"`
	Payload   []byte             `json:"payload"`
	On        bool               `json:"on"`
	Device    int                `json:"device"`
	EagerMode dispatch.EagerMode `json:"eager_mode"`
	Options   map[string]string  `json:"options"`
	Scope     string             `json:"scope"`
	Nodes     int                `json:"nodes"`
	PerNode   int                `json:"per_node"`
	Places    [][]int            `json:"places"`
	Shape     []int              `json:"shape"`
}

// answer returns {"result": ...} or {"error": "..."}.
func answer(request []byte) []byte {
	result, err := run(request)
	reply := map[string]any{"result": result}
	if err != nil {
		reply = map[string]any{"error": err.Error()}
	}
	text, _ := json.Marshal(reply)
	return text
}

func run(request []byte) (result any, err error) {
	defer fault.Recover(&err)
	var c command
	if err := json.Unmarshal(request, &c); err != nil {
		return nil, err
	}
	switch c.Name {
	case "choose_backend":
		backend, err := c.Host.ChooseBackend()
		return map[string]string{"name": backend, "reason": c.Host.ReasonFor(backend)}, err
	case "prepare_plan":
		slice, err := tpus.Parse(c.TPU)
		if err == nil {
			_, err = c.Host.LoadPlugin("tpu")
		}
		if err != nil {
			return nil, err
		}
		return slice.Ranks(), nil
	case "begin_plan":
		engine.BeginPlan()
	case "end_plan":
		slice, err := tpus.Parse(c.TPU)
		if err == nil {
			engine.EndPlan(slice, c.Script)
		}
		return nil, err
	case "poll_plan":
		return engine.PollPlan()
	case "job_environment":
		return c.Host.JobEnvironment(c.Nodes, c.PerNode)
	case "arrange_mesh":
		return tpus.Arrange(c.Places, c.Shape)
	case "mark_region":
		return nil, engine.MarkRegion(c.Device, c.On)
	case "eager_mode":
		return engine.EagerMode(), nil
	case "swap_eager_mode":
		return engine.SwapEagerMode(c.EagerMode), nil
	case "swap_options":
		return engine.SwapOptions(c.Options), nil
	case "swap_scope":
		return engine.SwapScope(c.Scope), nil
	case "set_trace_scope":
		engine.SetTraceScope(c.Scope)
	case "swap_timeline":
		return engine.SwapTimeline(c.On), nil
	case "start":
		c.Host.World.Store = store
		if engine, err = dispatch.Start(c.Host); err != nil {
			return nil, err
		}
		return engine.Describe(), nil
	case "stop":
		return engine.Stop(), nil
	case "await_builds":
		return engine.AwaitBuilds(), nil
	case "cache":
		return upkeep(c.Host, c.Action)
	case "load_graph":
		return engine.LoadGraph(c.Key), nil
	case "store_graph":
		engine.StoreGraph(c.Key, c.Payload)
	case "end_step":
		return engine.EndStep(), nil
	case "stats":
		return engine.Stats(), nil
	case "reset_stats":
		engine.ResetStats()
	case "swap_precision":
		return engine.SwapPrecision(c.Precision), nil
	case "begin_capture":
		engine.BeginCapture()
	case "end_capture":
		return engine.EndCapture().Programs()
	case "begin_report":
		engine.BeginReport()
	case "end_report":
		return engine.EndReport(), nil
	case "swap_padding":
		return engine.SwapPadding(c.Padding), nil
	case "swap_dry":
		return engine.SwapDry(c.Dry), nil
	case "estimate":
		return engine.Estimate(c.Topology, c.Programs)
	case "rules":
		return aten.RuleNames(), nil
	case "stablehlo_for":
		return c.Programs[0].TextFor(c.TPU)
	case "compile_for":
		return engine.CompileFor(c.Topology, c.Programs[0])
	default:
		return nil, fmt.Errorf("unknown command %q", c.Name)
	}
	return nil, nil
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

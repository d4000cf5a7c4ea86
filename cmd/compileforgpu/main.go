// Command compileforgpu has XLA's CUDA plugin compile programs for a GPU that is not there. It needs no driver.
//
// Its argument is a folder in which the wheels of the plugin, of ptxas and of libdevice are installed. It reads one program as JSON
// after another, and answers each with a line. conformance/second_compiler drives it.
package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"

	"torchtpu-go/internal/compile"
	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/optimized"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/plan"
	"torchtpu-go/internal/stablehlo"
	"torchtpu-go/internal/target"
	"torchtpu-go/internal/target/cuda"
	"torchtpu-go/internal/tpus"
)

// h100 is what the compiler would otherwise ask the card. The figures are from NVIDIA's data sheet and its table of compute capabilities.
const h100 = `platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
	cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
	core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
	device_memory_size: 80000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
	threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
	thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
	block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
	registers_per_core_limit: 65536 registers_per_block_limit: 65536
	shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
	device_interconnect_info { active_links: 18 }
	driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0" dnn_version: "9.12.0" cub_version: "3.1.2"
}`

type answer struct {
	Error       string `json:"error"`
	Temporaries int    `json:"temporaries"`
	// Modelled is the cost model's figure for those, with what a TPU would keep in its fast memory.
	Modelled int `json:"modelled_temporaries"`
	optimized.Schedule
}

func compiled(plugin *pjrt.Plugin, flags map[string]any, p plan.Program) (a answer, err error) {
	devices := 1
	for _, id := range p.Devices {
		devices = max(devices, id+1)
	}
	topology, err := plugin.NewTopology("", map[string]any{"target_config": h100, "topology": fmt.Sprint("1x1x", devices)})
	if err != nil {
		return a, err
	}
	defer topology.Destroy()
	// A GPU takes no tuple of arguments.
	result, err := topology.Compile(p.StableHLO, compile.Options(flags, p.Options, p.Devices))
	if err != nil {
		return a, err
	}
	main, _ := stablehlo.Read(p.StableHLO)
	a.Temporaries, a.Modelled = result.Temporaries, cost.Of(main, tpus.Usual.Slices()[1]).Temporaries.High/cost.TemporariesMargin
	a.Schedule, err = optimized.ScheduleOf(result.Optimized)
	return a, err
}

func serve(wheels string) error {
	toolkit := host.Host{NVIDIAFolders: []string{filepath.Join(wheels, "nvidia")}}.CUDAToolkit()
	libraries, _ := filepath.Glob(filepath.Join(wheels, "jax_plugins/xla_cuda*/xla_cuda_plugin.so"))
	if toolkit == "" || libraries == nil {
		return fmt.Errorf("%s lacks the CUDA plugin or libdevice: `make second-compiler` installs them", wheels)
	}
	plugin, err := pjrt.Load(libraries[0])
	if err != nil {
		return err
	}
	flags := target.Overridden(cuda.Target.Flags, map[string]string{cuda.Target.ToolkitFlag: toolkit})
	for requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout); err == nil; {
		var p plan.Program
		if err = requests.Decode(&p); err == nil {
			a, refusal := compiled(plugin, flags, p)
			if refusal != nil {
				a.Error = cmp.Or(refusal.Error(), "refused")
			}
			err = answers.Encode(a)
		}
	}
	return err
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: compileforgpu FOLDER")
	}
	if err := serve(os.Args[1]); !errors.Is(err, io.EOF) {
		log.Fatal(err)
	}
}

// Package host knows the machine: its variables, its plugins and chips, and this process's place in a job.
package host

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/tpus"
)

// Host is what the Python side knows about the machine and the installed packages.
type Host struct {
	Environment map[string]string `json:"environment"`
	// Plugins maps "cpu", "tpu" and "cuda" to the library of each plugin that is installed.
	Plugins map[string]string `json:"plugins"`
	// NVIDIAFolders holds the folders in which NVIDIA's wheels are installed.
	NVIDIAFolders []string `json:"nvidia_folders"`
	// Wheels holds the version of libtpu's wheel and of each of NVIDIA's, by name.
	Wheels map[string]string `json:"wheels"`
	// OneDNN is the path of that library, if it is installed, and Threads the number that PyTorch may use.
	OneDNN  string `json:"onednn"`
	Threads int    `json:"threads"`
	// LAPACK is the path of the library through which PyTorch brings its build of that.
	LAPACK string `json:"lapack"`
	// JAXExporter is the command that starts the process for JAX's kernels, if JAX is installed.
	JAXExporter []string `json:"jax_exporter"`
	// TPUs holds the PCI id of each device that this process may open, and ClosedTPUs counts the host's others.
	TPUs       []string `json:"tpus"`
	ClosedTPUs int      `json:"closed_tpus"`
	GPUs       int      `json:"gpus"`
	World      World    `json:"world"`
	// Version is the package's, and DefaultCache the folder to use if no variable names one.
	Version      string `json:"version"`
	DefaultCache string `json:"default_cache"`
}

var requirements = map[string]string{
	"cpu":  "run `pip install xla-cpu-pjrt`",
	"tpu":  "install torchtpu-go with the extra [tpu]",
	"cuda": "install torchtpu-go with the extra [cuda]",
}

func (h Host) cpuDevices() (int, error) {
	const name, most = "TORCH_TPU_CPU_DEVICES", 64
	text := strings.TrimSpace(h.Environment[name])
	if text == "" {
		return 1, nil
	}
	count, err := strconv.Atoi(text)
	if err != nil || count < 1 || count > most {
		return 0, fmt.Errorf("%s=%q is not understood: set it to a whole number from 1 to %d", name, text, most)
	}
	return count, nil
}

// ChooseBackend returns "cpu", "tpu", "cuda", or the path of some other plugin.
func (h Host) ChooseBackend() (string, error) {
	const name = "TORCH_TPU_BACKEND"
	backend, err := h.Keyword(name, "auto", "tpu", "cuda", "cpu")
	switch path := strings.TrimSpace(h.Environment[name]); {
	case err != nil && !strings.ContainsAny(path, "/."):
		return "", fmt.Errorf("%w, or to the path of a PJRT plugin", err)
	case err != nil:
		return path, nil
	// With libtpu at hand, the user may know of a chip that we do not recognise.
	case backend == "tpu" && len(h.TPUs) == 0 && h.Plugins["tpu"]+h.setting("TPU_LIBRARY_PATH") == "":
		return "", fmt.Errorf("%s=tpu, but this machine has no TPU that we know, and no libtpu: unset it to run on the CPU backend", name)
	case backend != "auto":
		return backend, nil
	case len(h.TPUs) > 0:
		return "tpu", nil
	case h.GPUs > 0 && h.Plugins["cuda"] != "":
		return "cuda", nil
	}
	return "cpu", nil
}

// ReasonFor says why ChooseBackend returned a backend.
func (h Host) ReasonFor(backend string) string {
	switch named, _ := h.Keyword("TORCH_TPU_BACKEND", "auto"); {
	case named != "auto":
		return "TORCH_TPU_BACKEND names it"
	case backend == "tpu":
		return "this machine has a TPU"
	case backend == "cuda":
		return "this machine has a GPU and its plugin, and no TPU"
	case h.ClosedTPUs > 0:
		return fmt.Sprintf("this process may open none of the host's %d TPU devices: give it their files in /dev/vfio", h.ClosedTPUs)
	case h.GPUs > 0:
		return "this machine has no TPU; to use its GPU, " + requirements["cuda"]
	}
	return "this machine has no TPU and no GPU"
}

// LoadPlugin loads the plugin of a backend that ChooseBackend could return.
func (h Host) LoadPlugin(backend string) (*pjrt.Plugin, error) {
	path, remedy := backend, "set TORCH_TPU_BACKEND to auto, tpu, cuda, cpu or the path of a PJRT plugin"
	if requirement, named := requirements[backend]; named {
		path, remedy = h.Plugins[backend], requirement
	}
	var preloading error
	if backend == "cuda" {
		// The plugin finds NVIDIA's libraries by name alone. One that is missing may be the system's.
		for _, library := range h.cudaLibraries() {
			preloading = errors.Join(preloading, pjrt.Preload(library))
		}
	}
	if override := h.Environment["TPU_LIBRARY_PATH"]; backend == "tpu" && override != "" {
		path, remedy = override, "correct or unset TPU_LIBRARY_PATH"
	}
	if path == "" {
		return nil, fmt.Errorf("the PJRT plugin for %s is not installed: %s", backend, remedy)
	}
	if version := h.Wheels["libtpu"]; path == h.Plugins["tpu"] && version != "" && slices.Compare(releaseOf(version), releaseOf(oldestLibtpu)) < 0 {
		return nil, fmt.Errorf("libtpu %s is too old for torchtpu-go: run `pip install \"libtpu>=%s\"`", version, oldestLibtpu)
	}
	// A path may name libtpu too.
	named, _ := h.Keyword("TORCH_TPU_BACKEND", "auto", "tpu")
	if len(h.TPUs) == 0 && named != "tpu" && backend != "cpu" && backend != "cuda" {
		prepareLibtpuWithoutChip()
	}
	// XLA logs its start-up to stderr unless told to keep to warnings.
	setDefault("TF_CPP_MIN_LOG_LEVEL", "1")
	plugin, err := pjrt.Load(path)
	if err != nil {
		return nil, fmt.Errorf("the PJRT plugin %s did not load (%w): %s", path, errors.Join(err, preloading), remedy)
	}
	return plugin, nil
}

// oldestLibtpu is the floor of the extra [tpu]. Some images bring an older one, which pip keeps if the extra is left out.
const oldestLibtpu = "0.0.55"

// releaseOf returns the leading numbers of a version such as 0.0.56.dev20260901.
func releaseOf(version string) []int {
	release := make([]int, 3)
	_, _ = fmt.Sscanf(version, "%d.%d.%d", &release[0], &release[1], &release[2])
	return release
}

// CUDAToolkit returns the folder in which NVIDIA's wheels have put ptxas and libdevice, if they have.
func (h Host) CUDAToolkit() string {
	for _, folder := range h.NVIDIAFolders {
		if found, _ := fs.Glob(os.DirFS(folder), "cu[0-9]*/nvvm/libdevice"); found != nil {
			return filepath.Join(folder, found[len(found)-1], "..", "..")
		}
	}
	return ""
}

// Chip returns the generation of the host's TPU. With none that we know, it is the usual one.
func (h Host) Chip() *tpus.Generation {
	if len(h.TPUs) == 0 {
		return tpus.Usual
	}
	return cmp.Or(tpus.WithPCIID(h.TPUs[0]), tpus.Usual)
}

// HasLibtpu reports whether LoadPlugin has a libtpu to try.
func (h Host) HasLibtpu() bool {
	return h.Plugins["tpu"] != "" || h.Environment["TPU_LIBRARY_PATH"] != ""
}

// cudaLibraries finds the libraries that JAX loads before the CUDA plugin, each after those that it needs.
func (h Host) cudaLibraries() (files []string) {
	if h.GPUs == 0 {
		return nil
	}
	for _, name := range strings.Fields("cudart nvrtc cublasLt cublas nccl cupti cusparse cusolver cufft nvshmem_host cudnn") {
		for _, folder := range h.NVIDIAFolders {
			// The folder is kept out of the pattern, since its name may hold a bracket.
			found, _ := fs.Glob(os.DirFS(folder), "*/lib/lib"+name+".so.*")
			for _, file := range found {
				files = append(files, filepath.Join(folder, file))
			}
		}
	}
	return files
}

// prepareLibtpuWithoutChip keeps libtpu from asking a metadata server, writing logs, and taking
// its host-wide lock.
func prepareLibtpuWithoutChip() {
	_ = os.Setenv("TPU_SKIP_MDS_QUERY", "1")
	for name, value := range map[string]string{
		"TPU_ACCELERATOR_TYPE": "v6e-4", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0",
		"TPU_LOG_DIR": "disabled", "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
	} {
		setDefault(name, value)
	}
}

func setDefault(name, value string) {
	if _, set := os.LookupEnv(name); !set {
		_ = os.Setenv(name, value)
	}
}

// Connect starts the backend that the host asks for.
func (h Host) Connect() (*pjrt.Client, error) {
	backend, err := h.ChooseBackend()
	if err != nil {
		return nil, err
	}
	count, err := h.cpuDevices()
	if err != nil {
		return nil, err
	}
	joining, err := h.join(backend)
	if err != nil {
		return nil, err
	}
	if backend != "tpu" {
		return h.newClient(backend, count, joining)
	}
	// libtpu may meet the other ranks when it is loaded, or when its client is made.
	var client *pjrt.Client
	explainingDelay(h.startingCause(), func() { client, err = h.newClient(backend, count, joining) })
	return client, err
}

// By default XLA keeps to three quarters of a card. What we leave is for CUDA's context, loaded code and NCCL, which lie
// outside of its pool. This has not been measured.
const cudaMemoryFraction = 0.97

func (h Host) newClient(backend string, count int, joining map[string]any) (*pjrt.Client, error) {
	plugin, err := h.LoadPlugin(backend)
	if err != nil {
		return nil, err
	}
	options := map[string]map[string]any{
		"cpu":  {"cpu_device_count": count},
		"cuda": {"platform_name": "cuda", "allocator": "default", "preallocate": false, "memory_fraction": cudaMemoryFraction},
	}[backend]
	maps.Copy(options, joining)
	var client *pjrt.Client
	create := func() { client, err = plugin.NewClient(options, h.World.Store) }
	if backend == "tpu" || backend == "cuda" {
		create()
	} else {
		pjrt.WithoutSignals(func() { h.withThreadCount(create) })
	}
	if err != nil {
		return nil, fmt.Errorf("the backend %s did not start (%w): set TORCH_TPU_BACKEND=cpu to run without it", backend, err)
	}
	return client, nil
}

// withThreadCount has the CPU plugin size its pools as PyTorch does its own. It reads a variable for that,
// which must not reach a child process, since that may have been given another count.
func (h Host) withThreadCount(create func()) {
	const name = "PJRT_NPROC"
	if h.Threads > 0 && pjrt.Getenv(name) == "" {
		_ = os.Setenv(name, strconv.Itoa(h.Threads))
		defer os.Unsetenv(name)
	}
	create()
}

# Every target sets up what it needs in .venv, given Python 3.11+, Go and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
VLLM := .venv-vllm/bin
NEWEST := .venv-newest/bin
NEWEST_PYTHON ?= python3.15
# These run on the oldest torch, which is vLLM's, and on the newest Python.
SHORT_SUITE := $(addprefix tests/test_,$(addsuffix .py,aliasing compile control_flow device graphs optimizers patches recurrent sparse))
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
UV := $(BIN)/python -m uv pip install --quiet --compile-bytecode
INSTALL := $(UV) --python $(BIN)/python
STATICCHECK := honnef.co/go/tools/cmd/staticcheck@v0.8.2
CPP := $(wildcard csrc/* internal/onednn/*.cpp internal/onednn/*.h) internal/abi/abi.h internal/pjrt/binding.h tests/stand_in_plugin.c conformance/loops/refusing_plugin.c
# The Go tests take the CPU plugin by its path.
CPU_PLUGIN = $(wildcard $(CURDIR)/.venv/lib/*/site-packages/xla_plugins/xla_cpu_pjrt/*.so)
# `make conformance` uses libtpu if it is there, and never installs it.
LIBTPU = $(wildcard $(TPU_LIBRARY_PATH) .venv/lib/*/site-packages/libtpu/libtpu.so)
UNVERIFIED := env -u TORCH_TPU_VERIFY
VERIFIED := env TORCH_TPU_VERIFY=1
# The checks' arrays are small, so by default they reach neither optimised code nor the portable bodies.
PORTABLE := $(UNVERIFIED) TORCH_TPU_KERNELS=portable TORCH_TPU_EFFORT=full
AS_TPU := $(UNVERIFIED) TORCH_TPU_FORMS=tpu

.PHONY: build libtpu vllm serve demo notebooks test test-go test-python test-slow test-versions test-tpu lint format bench second-compiler conformance wheel clean

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --group dev
	$(INSTALL) --no-build-isolation --editable ".[examples]"
	touch $@

build: .venv/installed
	$(BIN)/python hatch_build.py

libtpu: build
	$(INSTALL) --requirements pyproject.toml --extra tpu

# vLLM pins its torch, so it has an environment of its own.
.venv-vllm/installed: .venv/installed
	$(PYTHON) -m venv .venv-vllm
	$(UV) --python $(VLLM)/python --requirements pyproject.toml --extra vllm editables hatchling pytest
	$(UV) --python $(VLLM)/python --no-build-isolation --editable .
	touch $@

vllm: build .venv-vllm/installed
	$(VLLM)/python hatch_build.py

serve: vllm
	VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo $(VLLM)/vllm serve $(MODEL) --host 127.0.0.1 $(ARGS)

demo: build
	$(BIN)/python examples/demo.py

notebooks: build
	$(BIN)/marimo edit notebooks

test: test-go test-python

test-go: build
	TORCH_TPU_BACKEND=$(CPU_PLUGIN) go test -race ./...

test-python: build
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-slow: vllm test-versions
	$(INSTALL) --group slow
	$(BIN)/python -m pytest -m "slow and not libtpu"
	$(VLLM)/python -m pytest --confcutdir tests/with_vllm tests/with_vllm

.venv-newest/installed: .venv/installed
	$(BIN)/python -m uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) --python $(NEWEST)/python --requirements pyproject.toml editables hatchling numpy pytest torchvision transformers
	$(UV) --python $(NEWEST)/python --no-build-isolation --editable .
	touch $@

test-versions: vllm .venv-newest/installed
	$(VLLM)/python -m pytest $(SHORT_SUITE)
	$(NEWEST)/python -m pytest $(SHORT_SUITE)

test-tpu: libtpu
	$(BIN)/python -m pytest -m "libtpu and not slow"

$(BIN)/staticcheck: | .venv/installed
	GOBIN=$(CURDIR)/$(BIN) go install $(STATICCHECK)

lint: build $(BIN)/staticcheck
	@unformatted=$$(gofmt -l cmd internal); test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	go vet ./...
	$(BIN)/staticcheck ./...
	go run ./cmd/checklayers
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python hatch_build.py --warnings
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/marimo check --strict notebooks/[0-9]*.py

format: .venv/installed
	gofmt -w cmd internal
	$(BIN)/clang-format -i $(CPP)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: vllm
	$(INSTALL) --group bench
	$(BIN)/python -m benchmarks $(ARGS)

# The plugin is kept out of .venv, where a machine with a GPU would take it for its backend.
second-compiler: build
	$(INSTALL) --no-deps --upgrade --target build/newest jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm
	go build -o build/compileforgpu ./cmd/compileforgpu
	$(UNVERIFIED) $(BIN)/python -m conformance.second_compiler build/compileforgpu build/newest

conformance: second-compiler
	$(INSTALL) --group bench --group slow
	TORCH_TPU_BACKEND=$(CPU_PLUGIN) TORCH_TPU_NEWEST_PLUGIN=$(CURDIR)/build/newest/jax_plugins/xla_cuda13/xla_cuda_plugin.so go test ./internal/pjrt
	rm -rf build/programs/tests
	$(BIN)/python -m pytest $(if $(LIBTPU),-m "" --save-programs build/programs/tests,-m "not libtpu")
	$(UNVERIFIED) $(BIN)/python -m conformance.crashes
	$(UNVERIFIED) $(BIN)/python -m conformance.growing
	$(UNVERIFIED) $(BIN)/python -m conformance.edges.values
	$(UNVERIFIED) $(BIN)/python -m conformance.edges.reductions
	$(PORTABLE) $(BIN)/python -m conformance.edges.reductions
	$(UNVERIFIED) $(BIN)/python -m conformance.loops --seeds 2000
	$(UNVERIFIED) $(BIN)/python -m conformance.fuzz --seeds 2000
	$(VERIFIED) $(BIN)/python -m conformance.fuzz --seeds 2000
	$(PORTABLE) $(BIN)/python -m conformance.fuzz --seeds 2000
	$(AS_TPU) $(BIN)/python -m conformance.fuzz --seeds 2000
	$(UNVERIFIED) $(BIN)/python -m conformance $(if $(LIBTPU),--tpus) --table docs/support.md $(ARGS); \
		status=$$?; $(VERIFIED) $(BIN)/python -m conformance $(ARGS) || status=1; \
		$(AS_TPU) $(BIN)/python -m conformance $(ARGS) || status=1; \
		$(PORTABLE) $(BIN)/python -m conformance $(ARGS) && exit $$status

wheel: .venv/installed
	$(BIN)/python -m hatchling build

clean:
	rm -rf .venv .venv-newest .venv-vllm build dist internal/pjrt/include src/torchtpu/_native

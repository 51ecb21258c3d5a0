# `make` lists the targets. Each sets up what it needs; docs/development.md has the details.

PYTHON ?= python3
JOBS ?= 2
# A test spends much of its time waiting for its job, so there are more workers than cores.
WORKERS ?= $(shell echo $$((2 * $(JOBS))))
SECONDS ?= 60
SEED ?= 0
KILLS ?= 50
CUDA ?= 13
WHEELS ?= wheelhouse
GPU ?= cuda
RESULTS ?= gpu-results
BUDGET ?= 570
COMMIT ?= $(shell git describe --always --dirty 2>/dev/null)

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
CORE := build/core
STANDIN := build/standin
CXX_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.hpp' -o -name '*.cu')

# Pinned here, since they are installed apart from requirements-dev.txt.
MPICH := mpich==5.0.2
NVIDIA := nvidia-cuda-nvrtc==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88 \
	nvidia-cuda-cccl==13.0.85 nvidia-nccl-cu13==2.29.7
CLUSTERS := ray[train]==2.61.0 pyspark==4.3.0
TENSORFLOW := tensorflow-cpu==2.22.1
KERAS_2 := tf-keras==2.22.0
WHEEL_TOOLS := auditwheel==6.8.2 patchelf==0.19.3.0 ziglang==0.15.2

# Whatever writes to .venv takes turns, and so does whatever writes to one folder of build/. So two
# makes may share a checkout, and `make --jobs` compiles the core while pip installs torch.
LOCKED := flock Makefile

# The tests start thousands of processes, and each would compile the same modules again.
unexport PYTHONDONTWRITEBYTECODE

# Open MPI refuses by default to run as root, and to start more ranks than there are cores. It
# would also bind each rank to one core, which the progress thread then has to share. The contact
# files of an mpirun that a test has killed would stop a later one with the same process id.
mpirun = OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 \
	PRTE_MCA_prte_pmix_tool_support=0 \
	$(1)/mpirun --oversubscribe --bind-to none
MPIRUN := $(call mpirun,$(BIN)) -n 2
stress = timeout $$(($(2) + 240)) env $(call mpirun,$(BIN)) -n $(1) \
	$(3) $(BIN)/python tests/stress.py $(2) $(SEED)

ifeq ($(filter cuda standin,$(GPU)),)
$(error GPU must be cuda or standin, got '$(GPU)')
endif
ifneq ($(and $(filter standin,$(GPU)),$(filter test-gpu bench-gpu,$(MAKECMDGOALS))),)
$(error test-gpu and bench-gpu need real GPUs. To rehearse them, make gpu-verdict GPU=standin)
endif
GPU_VENV := .venv-gpu
GPU_BIN := $(GPU_VENV)/bin
GPU_PACKAGES_cuda := cupy-cuda$(CUDA)x
GPU_PACKAGES_standin := $(NVIDIA)
# Where the folder of wheels exists, pip takes everything from there and leaves the network alone.
OFFLINE := $(if $(wildcard $(WHEELS)),PIP_NO_INDEX=1 PIP_FIND_LINKS=$(WHEELS))
GPU_MPIRUN := $(call mpirun,$(GPU_BIN))
GPU_LAYOUTS := 1-auto 2-nccl 3-nccl 2-mpi 3-shm
WITH_SCRIPTS := PYTHONPATH=scripts$${PYTHONPATH:+:$$PYTHONPATH}
GPU_BENCH := $(GPU_BIN)/rondel bench
# One for each GPU, but at least two: a single rank would communicate nothing.
GPU_RANKS = $$($(GPU_BIN)/python -c 'import torch; print(max(2, torch.cuda.device_count()))')

.PHONY: help setup build demo test test-all lint format docs bench wheel clean
.PHONY: stress chaos sanitize sanitize-address sanitize-thread
.PHONY: compile-core compile-address compile-thread
.PHONY: gpu-wheels setup-gpu test-gpu bench-gpu gpu-verdict

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-11s %s\n", $$1, $$2 }' Makefile

setup: build $(VENV)/.mpich $(STANDIN)/libstandin.so ## Create .venv with Rondel (editable), both MPI libraries and the tools

build: compile-core $(VENV)/.rondel ## Recompile what changed in the C++ core
	@flock $(CORE) $(BIN)/cmake --install $(CORE)

compile-core compile-address compile-thread: compile-%: build/%/build.ninja
	@flock build/$* $(BIN)/cmake --build build/$* --parallel $(JOBS)

demo: build ## Train the digits example on two ranks
	$(MPIRUN) $(BIN)/python examples/digits.py

test: setup ## Run the tests; ARGS goes to pytest
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup $(ARGS)

# Some of the slow tests measure time, so here each worker has a core.
test-all: $(VENV)/.clusters $(VENV)/.tensorflow ## The same, with the slow tests and at every layout of ranks
	$(MAKE) test WORKERS=$(JOBS) ARGS="--thorough $(ARGS)"

stress: build ## Check random collectives from several threads, for SECONDS
	$(call stress,5,$(SECONDS),)

chaos: build ## Kill an elastic job's ranks KILLS times, and check its weights
	timeout $$(($(KILLS) * 60 + 120)) $(BIN)/python tests/chaos.py $(KILLS) $(SEED)

sanitize: sanitize-address sanitize-thread ## The same and the fuzzers, under the sanitizers

sanitize-address sanitize-thread: sanitize-%: compile-% $(VENV)/.rondel
	$(call stress,3,$(SECONDS),tests/sanitized/run $* build/$*)
	RONDEL_TRANSPORT=mpi $(call stress,3,$(SECONDS),tests/sanitized/run $* build/$*)
	RONDEL_TRANSPORT=tcp RONDEL_TCP_FLOWS=3 \
		$(call stress,3,$(SECONDS),tests/sanitized/run $* build/$*)
	tests/sanitized/run $* build/$* $(BIN)/python -m pytest -q -s tests/unit/test_fuzz.py \
		tests/unit/test_mesh.py -k "control or mesh"

lint: $(VENV)/.rondel ## Check style, the direction of imports, and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.tools ## Format the Python and the C++
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

docs: build ## Write the API reference and the table of options that do not combine
	$(BIN)/python scripts/write_compatibility.py
	$(BIN)/python scripts/write_reference.py

bench: build $(VENV)/.tensorflow ## Measure the docs' figures again, or only the sections in ARGS
	$(BIN)/python scripts/update_figures.py $(ARGS)

gpu-wheels: | $(BIN)/pip ## Fetch all but torch that the next three need, for a machine with no network
	$(BIN)/python scripts/gather_wheels.py --dest $(WHEELS) --have "$(HAVE)" \
		--packages $(GPU_PACKAGES_$(GPU)) $(ARGS)

setup-gpu:
	$(OFFLINE) $(LOCKED) scripts/setup-gpu.sh $(PYTHON) $(GPU_VENV) $(GPU)
ifeq ($(GPU),standin)
	$(OFFLINE) $(MAKE) --jobs $$(nproc) VENV=$(GPU_VENV) $(STANDIN)/libstandin.so
endif

test-gpu: setup-gpu ## Run the collective and training tests on real GPUs, with PYTHON's torch
	$(WITH_SCRIPTS) $(GPU_BIN)/python -m pytest -p verdict.selection \
		tests/ranks tests/jobs/gpu/test_real_*.py $(GPU_LAYOUTS:%=--layout openmpi-%-cuda) $(ARGS)

bench-gpu: setup-gpu ## Time the kernels, allreduce and a training step on real GPUs
	$(GPU_MPIRUN) -n 1 $(GPU_BENCH) kernel --device cuda
	$(GPU_MPIRUN) -n 1 $(GPU_BENCH) targets --device cuda
	RONDEL_TRANSPORT=nccl $(GPU_MPIRUN) -n $(GPU_RANKS) \
		$(GPU_BENCH) targets --device cuda --parts call,resnet50,gpt2,many,wide,transformer
	RONDEL_TRANSPORT=nccl $(GPU_MPIRUN) -n $(GPU_RANKS) \
		$(GPU_BENCH) allreduce --device cuda -b 1K -e 256M -f 8
	RONDEL_TRANSPORT=nccl $(GPU_MPIRUN) -n $(GPU_RANKS) $(GPU_BENCH) step --device cuda

gpu-verdict: ## Build, test and measure on real GPUs within BUDGET seconds, and fill RESULTS
	$(WITH_SCRIPTS) $(PYTHON) -m verdict --gpu $(GPU) \
		--venv $(GPU_VENV) --results "$(RESULTS)" --budget $(BUDGET) --commit "$(COMMIT)" \
		--layouts $(GPU_LAYOUTS)

wheel: $(VENV)/.wheel-tools ## Build an sdist and a manylinux wheel into dist/
	PATH="$(CURDIR)/$(BIN):$$PATH" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) scripts/build-wheel.sh

clean: ## Remove everything built, except .venv
	rm -rf build dist src/rondel/*.so .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find src tests examples -name __pycache__ -prune -exec rm -rf {} +

$(BIN)/pip:
	$(LOCKED) scripts/create-venv.sh $(PYTHON) $(VENV)

$(VENV)/.build-tools: requirements-dev.txt | $(BIN)/pip
	$(LOCKED) $(PIP) install --quiet --constraint requirements-dev.txt cmake nanobind ninja
	@touch $@

$(VENV)/.tools: $(VENV)/.build-tools
	$(LOCKED) $(PIP) install -r requirements-dev.txt
	@touch $@

# Spark also needs Java 17 or later, which pip does not bring.
$(VENV)/.clusters: Makefile $(VENV)/.rondel
	$(LOCKED) $(PIP) install --quiet $(CLUSTERS:%='%')
	@touch $@

# TensorFlow has a folder of its own, since other libraries would import it wherever they find it.
$(VENV)/.tensorflow: Makefile $(VENV)/.rondel
	$(LOCKED) $(PIP) install --quiet --upgrade --constraint requirements-dev.txt \
		--target $(VENV)/tensorflow $(TENSORFLOW)
	$(LOCKED) $(PIP) install --quiet --upgrade --no-deps --target $(VENV)/tensorflow $(KERAS_2)
	@touch $@

$(VENV)/.mpich: Makefile | $(BIN)/pip
	$(LOCKED) $(PIP) install --quiet --no-deps --no-warn-script-location --ignore-installed \
		--prefix $(VENV)/mpich $(MPICH)
	@touch $@

# The tests compile the kernels with the real NVRTC, and read the real headers.
$(VENV)/.nvidia: Makefile | $(BIN)/pip
	$(LOCKED) $(PIP) install --quiet --no-deps --upgrade --target $(VENV)/nvidia $(NVIDIA)
	@touch $@

$(STANDIN)/%.o: tests/standin/%.cpp $(wildcard tests/standin/*.hpp) \
		$(wildcard csrc/device/*.hpp csrc/device/cuda/*) | $(VENV)/.nvidia
	@mkdir -p $(@D)
	$(CXX) -std=c++20 -O1 -fPIC -ffp-contract=off -fno-strict-aliasing -Wall -Wextra -Werror \
		-Wno-unknown-pragmas -Icsrc -isystem $(VENV)/nvidia/nvidia/cu13/include \
		-isystem $(VENV)/nvidia/nvidia/cu13/include/cccl \
		-isystem $(VENV)/nvidia/nvidia/nccl/include -c $< -o $@

$(STANDIN)/libstandin.so: $(patsubst tests/%.cpp,build/%.o,$(wildcard tests/standin/*.cpp))
	$(CXX) -shared -pthread -Wl,-Bsymbolic $^ -o $@

$(VENV)/.wheel-tools: Makefile $(VENV)/.tools
	$(LOCKED) $(PIP) install $(WHEEL_TOOLS)
	@touch $@

# The editable install only puts src/ on the path. `build` compiles the core into src/rondel.
$(VENV)/.rondel: pyproject.toml $(VENV)/.tools
	SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace \
		$(LOCKED) $(PIP) install --quiet --no-build-isolation --editable '.[bench,report,examples]'
	@touch $@

OPTIONS_core := -DCMAKE_BUILD_TYPE=Release -DRONDEL_WERROR=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON
DEBUG := -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1
OPTIONS_address := $(DEBUG) -DRONDEL_SANITIZE=address,undefined
OPTIONS_thread := $(DEBUG) -DRONDEL_SANITIZE=thread

# The options for unity builds make one unit of nanobind's library, which then compiles faster.
$(CORE)/build.ninja build/address/build.ninja build/thread/build.ninja: \
		build/%/build.ninja: $(VENV)/.build-tools
	@mkdir -p $(@D)
	flock $(@D) $(BIN)/cmake -S . -B $(@D) -G Ninja --log-level=WARNING $(OPTIONS_$*) \
		-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
		-DCMAKE_INSTALL_PREFIX="$(CURDIR)/src" -DCMAKE_INSTALL_MESSAGE=NEVER \
		-DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" \
		-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	@touch $@

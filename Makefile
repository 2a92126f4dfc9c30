# Every target sets up .venv first. To choose the interpreter: make demo PYTHON=/path/to/python3.12
BIN := .venv/bin
# The benchmarks' interpreter; one that has PyTorch adds it as a peer.
BENCH_PYTHON ?= $(BIN)/python
BENCHMARKS ?= fuse mixture ops fields gpu_step sgmcmc_speed deconvolution_speed deconvolution_wait reference_speed
ACCURACY ?= deconvolution_accuracy reference_accuracy reference_settings purity_accuracy compare_accuracy sgmcmc_accuracy fields_posteriors
TEST_BIN = $(BIN)
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(TEST_BIN)/pytest -n auto --maxprocesses 4 \
	--dist loadfile --no-loadscope-reorder
# cuda or opencl, from a DEVICE such as cuda:1.
BACK_END := $(firstword $(subst :, ,$(or $(DEVICE),cuda)))
# Nothing is installed for an interpreter that is not ours.
ifeq ($(BENCH_PYTHON),$(BIN)/python)
BENCH_INSTALLS := .venv/installed-$(BACK_END:cuda=cuda-peers)
endif

.PHONY: demo test test-slow test-all test-extra test-versions lint docs notebooks test-gpu bench accuracy dev gpu-bundle gpu-rehearsal

demo: .venv/installed
	$(BIN)/bayesops demo --force

test: dev
	$(PYTEST) -m "not slow"

test-slow: dev
	$(PYTEST) -m "slow and not extra"

test-all: test test-slow

test-extra: dev
	$(PYTEST) -m extra

# WITH is "floors", or a package to install beside, such as pymc-marketing or "bambi[nutpie]".
test-versions: TEST_BIN = .cache/versions/bin
test-versions: .venv/installed
	$(BIN)/python scripts/other_versions.py "$(WITH)" .cache/versions
	$(PYTEST) -m "not slow"

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

notebooks: dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb
	$(BIN)/python scripts/tidy_notebooks.py notebooks/*.ipynb

test-gpu: .venv/installed-$(BACK_END)
	BAYESOPS_TEST_DEVICE=$(or $(DEVICE),cuda) $(BIN)/pytest tests/gpu

bench: $(if $(DEVICE),$(BENCH_INSTALLS),dev)
ifdef DEVICE
	$(BENCH_PYTHON) -m benchmarks.gpu $(DEVICE)
else
	set -e; for name in $(BENCHMARKS); do $(BENCH_PYTHON) -m benchmarks.$$name; done
endif

gpu-bundle: dev
	$(BIN)/python -m scripts.gpu_bundle.build

# For one stage alone: make gpu-rehearsal STAGE="tests tests/gpu/test_ops.py"
gpu-rehearsal: gpu-bundle
	sh .ci/gpu-tools
	$(BIN)/python -m scripts.gpu_bundle.rehearse $(STAGE)

accuracy: dev
	set -e; for name in $(ACCURACY); do $(BIN)/python -m benchmarks.$$name; done

dev: .venv/installed-dev

.venv/installed: pyproject.toml constraints.txt
	PYTHON="$(PYTHON)" sh scripts/setup .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt
	PYTHON="$(PYTHON)" sh scripts/setup ".[dev]"
	touch $@ .venv/installed

# PyCUDA is compiled against the toolkit around nvcc. The nvcc on the PATH may be only a wrapper.
.venv/installed-cuda: .venv/installed-dev
	@command -v nvcc > /dev/null || { \
		echo "PyCUDA is built against the CUDA 13 toolkit. Put its nvcc on the PATH." >&2; exit 1; }
	PATH="$$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/.* _HERE_=//p'):$$PATH" \
		sh scripts/setup ".[cuda-libraries]"
	touch $@

# PyTorch pins NVIDIA's packages for itself, so their lines of constraints.txt do not apply here.
.venv/installed-cuda-peers: .venv/installed-cuda
	grep -Ev '^(cuda|nvidia)-' constraints.txt | $(BIN)/uv pip install --quiet \
		--python $(BIN)/python --constraint - --editable ".[cuda-libraries,cuda-peers]"
	touch $@

.venv/installed-opencl: .venv/installed-dev
	sh scripts/setup ".[opencl]"
	touch $@

.venv/installed-%:
	$(error DEVICE must be cuda[:n] or opencl[:n], not $(DEVICE))

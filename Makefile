# CONTRIBUTING.md describes these targets.

PYTHON ?= python3
VENV ?= .venv
# Further arguments for `uv pip install`, such as a version of JAX.
PIP_ARGS ?=
# Further arguments for the demo, the tests or the benchmark.
ARGS ?=
# If set, the tests include those that are marked exhaustive.
EXHAUSTIVE ?=

BIN := $(VENV)/bin
TORCHREC := $(abspath $(VENV))/torchrec
NATIVE := $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(if $(EXHAUSTIVE),--exhaustive)
# Unlike pip, uv fetches the packages while jtbe compiles, and can install an extra without jtbe.
INSTALL := $(BIN)/uv pip install -q --system-certs --python $(BIN)/python
# uv compiles no bytecode, so Python must keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all harden fuzz neon torchrec lint docs benchmark wheel gpu-check install

demo: $(VENV)/installed $(VENV)/extra-demo
	$(BIN)/python examples/movielens.py $(ARGS)

test: $(VENV)/installed $(VENV)/extra-test
	$(PYTEST) $(ARGS)

test-all:
	.ci/run --exhaustive

# tests/piped/__init__.py says what these three need.
harden: fuzz
	$(PYTEST) --backend=asan --backend=tsan -m backend

fuzz: $(VENV)/installed $(VENV)/extra-test $(VENV)/extra-fuzz
	$(PYTEST) tests/hardening

neon: $(VENV)/installed $(VENV)/extra-test
	$(PYTEST) --backend=neon -m backend

torchrec: $(VENV)/installed $(VENV)/extra-test $(TORCHREC)/installed
	PYTHONPATH=$(TORCHREC) PATH="$(TORCHREC)/bin:$$PATH" $(PYTEST) -m torchrec tests/project/test_recipes.py

lint: $(VENV)/extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# The API reference needs scripts/docstring_style.py, which imports its neighbour.
docs: $(VENV)/extra-docs
	PYTHONPATH=scripts $(BIN)/zensical build --clean --strict

benchmark: $(VENV)/installed $(VENV)/extra-test
	$(BIN)/python benchmarks/run.py $(ARGS)

wheel:
	scripts/build_wheel.sh $(PYTHON)

# Uses the Python that it is given, since a GPU machine may have no network to make another.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

install: $(VENV)/installed $(VENV)/extra-test $(VENV)/extra-lint

$(BIN)/uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv

# The packages of one extra, without jtbe itself, so that nothing is compiled.
$(VENV)/extra-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) -r pyproject.toml --extra $* $(PIP_ARGS)
	@touch $@

# TorchRec has a folder to itself, so that the other tests show that jtbe needs no torch. Its
# dependencies would bring FBGEMM's build for GPUs.
$(TORCHREC)/installed: benchmarks/against_peers/requirements.txt | $(BIN)/uv
	rm -rf $(@D)
	$(BIN)/python -m pip install -q --no-compile --target $(@D) -r $<
	$(BIN)/python -m pip install -q --no-compile --target $(@D) --no-deps torchrec==1.8.0
	@touch $@

# The file `installed` holds the JTBE_CUDA that was last asked for. That stays in force for later
# builds, and asking for another starts one.
LAST_CUDA := $(shell cat $(VENV)/installed 2> /dev/null)
JTBE_CUDA ?= $(LAST_CUDA)
ifneq ($(JTBE_CUDA),$(LAST_CUDA))
.PHONY: $(VENV)/installed
endif

HAS_NVIDIA_DRIVER := $(wildcard /proc/driver/nvidia)$(shell command -v nvidia-smi)
ifeq ($(JTBE_CUDA)$(HAS_NVIDIA_DRIVER),)
CUDA := OFF
NOTE := There is no NVIDIA driver, so the CUDA kernels are left out: JTBE_CUDA=ON or pip builds them.
else ifeq ($(JTBE_CUDA),OFF)
CUDA := OFF
NOTE := JTBE_CUDA is OFF, so the CUDA kernels are left out.
else
CUDA := $(or $(JTBE_CUDA),AUTO)
NOTE := With CUDA this takes several minutes: JTBE_CUDA=OFF leaves that out.
endif

$(VENV)/installed: pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(filter ffi/%,$(NATIVE)) | $(BIN)/uv
	@echo "Building jtbe. $(NOTE)"
	JTBE_CUDA=$(CUDA) $(INSTALL) --reinstall-package jtbe -e . $(PIP_ARGS)
	@echo $(JTBE_CUDA) > $@

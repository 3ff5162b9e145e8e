PYTHON ?= python3
VENV ?= .venv
# Further arguments for pip, such as a version of JAX.
PIP_ARGS ?=
# Further arguments for the demo, the tests or the benchmark.
ARGS ?=

BIN := $(VENV)/bin
NATIVE := $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test harden fuzz neon lint benchmark wheel gpu-check install

demo: install
	$(BIN)/python examples/movielens.py $(ARGS)

test: install
	$(PYTEST) $(ARGS)

# tests/piped/__init__.py says what these three need.
harden: fuzz
	$(PYTEST) --backend=asan --backend=tsan -m backend

fuzz: install
	$(BIN)/python -m pip install -q atheris
	$(PYTEST) tests/hardening

neon: install
	$(PYTEST) --backend=neon -m backend

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

benchmark: install
	$(BIN)/python benchmarks/run.py $(ARGS)

wheel:
	scripts/build_wheel.sh $(PYTHON)

# Uses the Python that it is given, since a GPU machine may have no network to make another.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml CMakeLists.txt cmake/Cuda.cmake $(filter ffi/%,$(NATIVE))
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo "Building jtbe. With CUDA this takes several minutes: JTBE_CUDA=OFF leaves that out."
	$(BIN)/python -m pip install -q -e '.[test,lint]' $(PIP_ARGS)
	touch $@

# Every target does its own set-up, given Python 3.11 or later and a C++ compiler.
# docs/contributing.md describes the targets and these settings.
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax
TORCH ?= torch==2.13.0+cpu
JOBS ?= auto
ARGS ?=
IGNORE ?=

BIN := $(VENV)/bin
UV := .venv-uv/bin/uv
RUNTIME := CMakeLists.txt pyproject.toml $(shell find runtime)
# Installing also builds the embedding table.
RUNTIME += $(shell find src/jaxsplice/include src/jaxsplice/embedding/native -name '*.h')
RUNTIME += src/jaxsplice/embedding/_signatures.py scripts/build_embedding.py
SOURCES := $(wildcard src runtime tests examples benchmarks scripts)
CXX_FILES = $(shell find $(SOURCES) -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
PYTEST = $(BIN)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder -ra
# Compiling takes much of the tests' time. This turns off LLVM's passes and leaves XLA's own.
# test-slow, soak and the tests of GPUs and of PyTorch keep them all.
QUICKLY := JAX_DISABLE_MOST_OPTIMIZATIONS=1
WITH_BOTH_JITS := tests/state/test_lifetime.py tests/state/test_random_programs.py
# These spend their time in compilers, or in processes of their own.
SLOW := tests/build tests/derive tests/cuda tests/docs tests/examples tests/stress \
  tests/structure/test_typing.py tests/sharding/test_failures.py tests/values/test_shipping.py \
  tests/embedding/test_orbax.py tests/embedding/test_recommender.py tests/sharding/test_processes.py
# These try many programs, or collect garbage at every step. `make test` leaves them to test-slow.
THOROUGH := tests/state/test_constructs.py tests/state/test_lifetime.py \
  tests/state/test_random_programs.py tests/embedding/test_model.py tests/ops/test_compositions.py
STUB := src/jaxsplice/_runtime.pyi
STUBGEN = $(BIN)/python -m nanobind.stubgen --quiet -m jaxsplice._runtime -p runtime/stub.patterns
BENCHMARKS ?= $(filter-out %/harness.py,$(wildcard benchmarks/*.py))

export PATH := $(abspath $(BIN)):$(PATH)
# Tests start many interpreters, and each would otherwise compile all of JAX again.
export UV_COMPILE_BYTECODE := 1
export JAXSPLICE_ENZYME_DIR ?= $(abspath build/enzyme)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-one-device test-js-jit lint format stub bench run-lint run-format run-stub run-bench docs soak check-install clean
.PHONY: wheel enzyme test-torch bench-torch sanitize sanitize-address sanitize-thread run-sanitize
.DELETE_ON_ERROR:
.NOTPARALLEL:

demo: $(VENV)/has-examples
	$(BIN)/python examples/kepler/fit.py $(ARGS)

test: $(VENV)/has-test
	$(QUICKLY) $(PYTEST) $(or $(ARGS),$(addprefix --ignore=,$(SLOW) $(THOROUGH) $(IGNORE)))

test-slow: $(VENV)/has-test enzyme
	$(PYTEST) $(filter-out $(IGNORE),$(SLOW) $(THOROUGH)) $(addprefix --ignore=,$(IGNORE)) $(ARGS)

# The tests have four devices, but most users have one. So those of state also run with one.
test-one-device: $(VENV)/has-test
	JAX_NUM_CPU_DEVICES=1 $(QUICKLY) $(PYTEST) tests/state tests/embedding \
	  $(addprefix --ignore=,$(SLOW))

# Whatever runs under jax.jit must run under js.jit, with the same result.
test-js-jit: $(VENV)/has-test
	$(QUICKLY) $(PYTEST) --js-jit tests/ops tests/state tests/examples \
	  $(addprefix --ignore=,$(WITH_BOTH_JITS))

test-torch: $(VENV)/has-torch
	$(BIN)/python -m pytest -ra tests/pytorch $(ARGS)

bench-torch: $(VENV)/has-torch
	$(BIN)/python benchmarks/python.py

# The types are checked against the newest JAX, and the benchmarks' peers need the newest Python.
lint format stub bench: $(UV)
	@python=$$(scripts/find-python new) && \
	  $(MAKE) --no-print-directory run-$@ PYTHON="$$python" VENV=.venv-new JAX=jax

run-lint: $(VENV)/has-lint
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-cache
	@mkdir -p build && $(STUBGEN) -o build/runtime.pyi
	@diff $(STUB) build/runtime.pyi || { echo "$(STUB) is out of date: run make stub" >&2; exit 1; }
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin src/jaxsplice/_os

run-stub: $(VENV)/has-lint
	$(STUBGEN) -o $(STUB)

run-format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only $(SOURCES)
	$(BIN)/ruff format $(SOURCES)
	@$(BIN)/clang-format -i $(CXX_FILES)

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

run-bench: $(VENV)/has-bench enzyme
	@failed=0; for program in $(BENCHMARKS); do \
	  echo "== $$program"; $(BIN)/python $$program || failed=1; \
	done; exit $$failed

sanitize: sanitize-address sanitize-thread

# Each sanitizer has an environment of its own, with the runtime built for it.
sanitize-address sanitize-thread: sanitize-%:
	@$(MAKE) --no-print-directory run-sanitize VENV=.venv-$* SANITIZER=$*

run-sanitize: $(VENV)/has-sanitize
	$(QUICKLY) scripts/sanitize $(SANITIZER) $(BIN)/python $(ARGS)

soak: $(VENV)/has-test enzyme
	$(BIN)/python -m pytest -m soak -s $(ARGS)

wheel: $(UV)
	scripts/build-wheels

check-install: wheel
	old=$$(scripts/find-python old) && new=$$(scripts/find-python new) && \
	  "$$old" scripts/check_install.py --uv $(UV) --old "$$old" --new "$$new" $(ARGS)

clean:
	rm -rf .venv .venv-* build dist site

$(UV):
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "jaxsplice needs Python 3.11 or later: run make PYTHON=/path/to/python" >&2; exit 1; }
	"$(PYTHON)" -m venv --clear .venv-uv
	.venv-uv/bin/python -m pip install --quiet 'uv>=0.8'

# JAX goes in first and is then held, so that no other package can move it.
$(VENV)/jax.txt: | $(UV)
	$(UV) venv --quiet --clear $(VENV) \
	  --python "$$("$(PYTHON)" -c 'import os, sys; print(os.path.realpath(sys.executable))')"
	$(UV) pip install --quiet --python $(BIN)/python '$(JAX)'
	$(UV) pip freeze --quiet --python $(BIN)/python | grep -E '^jax(lib)?==' > $@

SANITIZED = $(if $(SANITIZER),-C cmake.define.SANITIZER=$(SANITIZER) -C cmake.build-type=None)
INSTALL = $(UV) pip install --quiet --python $(BIN)/python --constraint $(VENV)/jax.txt

$(VENV)/runtime: $(RUNTIME) $(VENV)/jax.txt
	$(INSTALL) --reinstall-package jaxsplice --editable . $(SANITIZED)
	@touch $@

# Some Pythons have no wheel of Enzyme, and all that does not need it can still run.
enzyme: $(VENV)/runtime
	-$(BIN)/jaxsplice install enzyme

# Only the CPU build has this version, so pip fails rather than fetch gigabytes of CUDA. uv would
# ignore the places where pip has been told to look.
$(VENV)/has-torch: $(VENV)/has-test
	.venv-uv/bin/python -m pip --python $(BIN)/python install --quiet --no-compile '$(TORCH)'
	@touch $@

# `$(VENV)/has-NAME` stands for jaxsplice and the dependency group NAME of pyproject.toml.
.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: $(VENV)/runtime
	$(INSTALL) --group $*
	@touch $@

-include gpu.mk systems.mk

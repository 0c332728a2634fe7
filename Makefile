PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
COMPILERS ?= .venv-compilers
# The saved modules came from this version.
COMPILERS_JAX := 0.10.2
ACCELERATOR ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda)

.PHONY: run test lint page lint-page fuzz bench test-compilers test-accelerator clean

run: $(READY)
	$(BIN)/spmdsim run scenarios/

test: $(READY)
	$(BIN)/pytest -q -n 2 -rfEs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The page's script and styles are committed as built, so only these two need Node.
page: frontend/node_modules
	npm --prefix frontend run --silent build

lint-page: page
	npm --prefix frontend run --silent lint
	git diff --exit-code --stat spmdsim/report/page/static

fuzz: $(READY)
	$(BIN)/pytest -q -n 2 -m hypothesis --hypothesis-profile=long
	$(BIN)/pytest -q -s -m fuzz tests/mutation

bench: $(READY)
	$(BIN)/python benchmarks/bench.py
	$(BIN)/python benchmarks/page.py
	$(BIN)/python benchmarks/commands.py

# libtpu runs with no network. Only root may ask for that without a user namespace.
# It is built for x86-64 Linux alone, and not every package index offers it. The TPU's tests then show as skipped.
test-compilers: $(COMPILERS)/.ready
	$(COMPILERS)/bin/python -m pip install --quiet "jax[tpu]==$(COMPILERS_JAX)" || \
		echo "libtpu could not be installed, so the TPU compiler is NOT tested." >&2
	TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu unshare -n $$([ "$$(id -u)" = 0 ] || echo -r) \
		$(COMPILERS)/bin/python -m pytest -q -rfEs -m compilers tests/compilers

# In an environment of its own, so that `make test` needs no accelerator's libraries.
test-accelerator: $(if $(ACCELERATOR),.venv-accelerator-$(ACCELERATOR)/.ready)
	$(if $(ACCELERATOR),,$(error no accelerator: nvidia-smi lists no GPU. On a TPU, pass ACCELERATOR=tpu))
	$(<D)/bin/pytest -q -rs -m accelerator --require-accelerator

clean:
	rm -rf $(VENV) $(COMPILERS) .venv-accelerator-* frontend/node_modules dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

frontend/node_modules: frontend/package-lock.json
	npm --prefix frontend ci --no-audit --no-fund --ignore-scripts
	touch $@

# pip compiles no editable package, and where Python may write no bytecode, every command would do it again.
$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m compileall -q spmdsim partitioners
	touch $@

.venv-accelerator-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[dev,$*]"
	touch $@

# Of CUDA, compiling needs only the plugin and ptxas.
$(COMPILERS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(COMPILERS)
	$(COMPILERS)/bin/python -m pip install --quiet --editable . hypothesis pytest \
		jax==$(COMPILERS_JAX) jax-cuda12-plugin==$(COMPILERS_JAX) nvidia-cuda-nvcc-cu12
	touch $@

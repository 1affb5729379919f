PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= scripts/uv-install $(BIN)/python
# More than the cores of a small machine, since many tests wait for Slurm.
WORKERS ?= 4
# pytest would import, and rewrite the asserts of, every package that offers a plugin.
PYTEST = $(BIN)/pytest --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest
PARALLEL_PYTEST = $(PYTEST) --numprocesses $(WORKERS) --dist worksteal
# The tests start Python some thousand times.
COMPILE = $(BIN)/python -m compileall -q orchestrator

.PHONY: demo test test-unit test-debian13 test-lowest test-newest collect lint bench install install-debian13

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

# orch alone, without its extras and the development tools.
$(VENV)/.installed-orch: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

demo: $(VENV)/.installed-orch
	$(BIN)/orch grid my_grid

test: install
	$(COMPILE)
	$(PARALLEL_PYTEST) $(ARGS)

test-unit: install
	$(PYTEST) --numprocesses 2 tests/unit $(ARGS)

# Other versions, each set in an environment of its own, with these packages of conda-forge.
CONDA_pinned := python=3.13 pytorch-cpu=2.14
CONDA_lowest := python=3.11 pytorch-cpu=2.12 minio-server
CONDA_newest := python=3.13 pytorch-cpu minio-server
# Between them, these use every library that orch depends on but Ray.
LIBRARY_TESTS := $(addprefix tests/unit/,config dashboard recipes reports secrets util) \
	$(addprefix tests/integration/,cli config dashboard dora grid secrets snapshot trackers) \
	tests/integration/recipes/test_fine_tuning.py tests/integration/training/test_remote.py

$(VENV)/envs/%/.installed: pyproject.toml constraints.txt scripts/make-env
	scripts/make-env $(@D) $* $(CONDA_$*)
	touch $@

install-debian13: $(VENV)/envs/pinned/.installed
	scripts/slurm-sandbox debian13 slurmd -V

# The cluster has its own folder and ports, so it can run beside the usual one.
# The tests of containers are left out: they build their image from torch's wheel, and conda-forge's is laid out otherwise.
test-debian13: export SLURM_SANDBOX_DIR ?= /tmp/slurm-sandbox-debian13
test-debian13: export SLURM_SANDBOX_PORT ?= 16917
test-debian13: BIN = $(VENV)/envs/pinned/bin
test-debian13: install-debian13
	$(COMPILE)
	scripts/slurm-sandbox debian13 scripts/slurm-sandbox run \
		$(PARALLEL_PYTEST) -m slurm --ignore tests/cluster/backends/test_containers.py $(ARGS)

test-lowest test-newest: BIN = $(abspath $(VENV))/envs/$*/bin
test-lowest test-newest: test-%: $(VENV)/envs/%/.installed
	$(COMPILE)
	PATH="$$PATH:$(BIN)" $(PARALLEL_PYTEST) -m "not slurm" $(or $(ARGS),$(LIBRARY_TESTS))

# After an install without bytecode, this compiles what the tests import once, and not in each worker.
collect: install
	$(PYTEST) --collect-only -qqq

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python scripts/bench_checkpoint.py
	$(BIN)/python scripts/bench_step.py
	$(BIN)/python scripts/bench_grid.py
	$(BIN)/python scripts/bench_packs.py
	$(BIN)/python scripts/bench_stale.py
	$(BIN)/python scripts/bench_ls.py
	$(BIN)/python scripts/bench_logging.py
	$(BIN)/python scripts/bench_dashboard.py
	$(BIN)/python scripts/bench_search.py

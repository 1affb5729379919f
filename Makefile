PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --quiet $(PIP_FLAGS)
# More than the cores of a small machine, since many tests wait for Slurm.
WORKERS ?= 4
# pytest would import, and rewrite the asserts of, every package that offers a plugin.
PYTEST := $(BIN)/pytest --disable-plugin-autoload -p xdist -p timeout -p hypothesispytest

.PHONY: demo test collect lint bench install

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orch grid my_grid

test: install
	$(BIN)/python -m compileall -q orchestrator  # The tests start Python some thousand times.
	$(PYTEST) --numprocesses $(WORKERS) --dist worksteal $(ARGS)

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
	$(BIN)/python scripts/bench_stale.py
	$(BIN)/python scripts/bench_ls.py
	$(BIN)/python scripts/bench_logging.py
	$(BIN)/python scripts/bench_dashboard.py

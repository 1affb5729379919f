PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench install

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/orch grid my_grid

test: install
	$(BIN)/python -m compileall -q orchestrator  # The tests start Python some thousand times.
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python scripts/bench_checkpoint.py
	$(BIN)/python scripts/bench_step.py
	$(BIN)/python scripts/bench_grid.py
	$(BIN)/python scripts/bench_ls.py
	$(BIN)/python scripts/bench_logging.py
	$(BIN)/python scripts/bench_dashboard.py

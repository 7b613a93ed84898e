PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow test-all lint benchmark gpu

demo: $(READY)
	$(BIN)/snugfit train examples/tickets.csv --out runs/demo --epochs 4 --overwrite
	$(BIN)/snugfit predict runs/demo --input "I was billed twice in March" \
		--input "the parcel still has not turned up" --input "it freezes when I open a photo"

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

test-all: $(READY)
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/pip install -q -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python benchmarks/speed.py

# `make gpu BIN=/path/to/bin READY=` uses an environment that is already there.
gpu: $(READY)
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmarks/gpu.py

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@

# Each target installs what it needs into .venv first.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow docs gpu-check bench format

demo: $(BIN)/sfda
	$(BIN)/sfda demo --run_dir runs/demo

test: $(BIN)/sfda
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

test-slow: $(BIN)/sfda
	$(BIN)/pytest -m slow

docs: $(BIN)/sfda
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

gpu-check: $(BIN)/sfda
	$(BIN)/pytest -m gpu --show-capture=stdout -rP

bench: $(BIN)/sfda
	$(BIN)/python benchmarks/speed.py $(ARGS)
	$(BIN)/python benchmarks/parts.py
	$(BIN)/python benchmarks/propagation.py

format: $(BIN)/sfda
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/sfda: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

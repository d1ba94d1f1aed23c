PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test lint generate bench

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

run: install
	$(BIN)/fbftl run

test: install
	$(BIN)/pytest -n 3 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: install
	$(BIN)/python -m fbftl_flwr.methods.discovery
	$(BIN)/python docs/generate.py

bench: install
	$(BIN)/python benchmarks/run.py $(ARGS)

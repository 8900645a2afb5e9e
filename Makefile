PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint corpus bench

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	mkdir -p build
	$(BIN)/onnxopt optimize models/demo.onnx build/demo.onnx

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -q -n auto

corpus: $(READY)
	$(BIN)/python -m scripts.corpus $(ARGS)

bench: $(READY)
	$(BIN)/python -m scripts.bench $(ARGS)

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# ONNX Runtime would otherwise report each session to its makers.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test lint docs corpus bench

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
	$(BIN)/pytest -q -rs -n auto

docs: $(READY)
	$(BIN)/python -m scripts.build_docs

corpus: $(READY)
	$(BIN)/python -m scripts.corpus $(ARGS)

bench: $(READY)
	$(BIN)/python -m scripts.bench $(ARGS)

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# ONNX Runtime would otherwise report each session to its makers.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test test-long faults lint docs corpus bench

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

test-long: $(READY)
	ONNXOPT_TEST_EFFORT=10 $(BIN)/pytest -q -n auto -rP tests/equivalence tests/rules

faults: $(READY)
	$(BIN)/python -m scripts.plant_faults $(ARGS)

docs: $(READY)
	$(BIN)/python -m scripts.build_docs

corpus: $(READY)
	$(BIN)/python -m scripts.corpus $(ARGS)

bench: $(READY)
	$(BIN)/python -m scripts.bench $(ARGS)

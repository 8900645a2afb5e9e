PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# ONNX Runtime would otherwise report each session to its makers.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test test-long test-oldest faults lint docs corpus bench programs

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
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest -q -rs -n auto --every-rule

test-long: $(READY)
	ONNXOPT_TEST_EFFORT=10 $(BIN)/pytest -q -n auto -rP --every-rule tests/equivalence tests/rules

test-oldest: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target .cache/oldest onnxruntime==1.23.0
	PYTHONPATH=$(CURDIR)/.cache/oldest $(BIN)/pytest -q -rs -n auto --ignore tests/project

faults: $(READY)
	$(BIN)/python -m scripts.plant_faults $(ARGS)

docs: $(READY)
	$(BIN)/python -m scripts.build_docs

corpus: $(READY)
	$(BIN)/python -m scripts.corpus $(ARGS)

bench: $(READY)
	$(BIN)/python -m scripts.bench $(ARGS)

programs: $(READY)
	$(BIN)/python -m scripts.programs $(ARGS)

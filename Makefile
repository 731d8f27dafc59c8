PYTHON ?= python3
WORKERS ?= auto
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup demo test lint test-real bench

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "setuptools>=77" -e ".[dev,mpi,stablehlo]" --config-settings editable_mode=strict
	touch $@

# A strict editable install links each source file, so it is redone when the list of files changes.
setup: .venv/installed
	@find transformer rules cli -type f -not -name '*.pyc' | sort > .venv/sources.new
	@cmp -s .venv/sources.new .venv/sources || $(BIN)/python -m pip install -q --no-deps \
		--no-build-isolation -e . --config-settings editable_mode=strict
	@mv .venv/sources.new .venv/sources

.venv/peers: models/requirements.txt | setup
	$(BIN)/python -m pip install -q -r models/requirements.txt
	$(BIN)/python -m pip install -q --no-deps silero-vad
	touch $@

demo: setup
	$(BIN)/python -m models.tiny build/demo/model.onnx
	$(BIN)/shardwright partition build/demo/model.onnx --devices 2 -o build/demo/out --force

test: setup
	$(BIN)/python -m pytest -q -n $(WORKERS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-real: setup .venv/peers
	$(BIN)/python -m pytest -q -m real

# The peers were installed with their bytecode, so ours is compiled too.
bench: setup .venv/peers
	$(BIN)/python -m compileall -q build/__editable__*
	$(BIN)/python -m benchmarks $(ROWS)

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

# Whole runs, exports and the manual's snippets.
SLOW := tests/export tests/stored tests/test_docs.py tests/test_examples.py tests/test_videos.py \
	tests/rllib_ext/spaces tests/rllib_ext/test_cluster.py tests/rllib_ext/test_life_cycle.py \
	tests/tianshou_ext/test_life_cycle.py

.PHONY: demo test test-slow lint bench test-compat test-wheel test-matrix

demo: $(READY)
	$(BIN)/python -m examples.local_ray examples.rllib_ppo
	$(BIN)/python -m examples.tianshou_ppo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile $(addprefix --ignore=,$(SLOW)) $(ARGS)

test-slow: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile $(SLOW) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

test-compat:
	tests/compat/run.sh

test-wheel:
	PYTHON=$(PYTHON) tests/install/run.sh core onnx

test-matrix:
	PYTHON=$(PYTHON) tests/install/run.sh $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

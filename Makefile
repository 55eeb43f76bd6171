PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow lint bench test-compat test-wheel test-matrix test-gpu

demo: RUNS := runs/demo-$(shell date +%Y%m%d-%H%M%S)
demo: $(READY)
	$(BIN)/rl-bridges train CartPole-v1 --out $(RUNS)/cartpole --minutes 0.5
	$(BIN)/python -m examples.local_ray rl_bridges.cli train examples.forage:Forage --out $(RUNS)/forage --framework rllib --minutes 1

test: $(READY)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(READY)
	$(PYTEST) -m slow $(ARGS)

test-gpu: $(READY)
	$(PYTEST) tests/gpu $(ARGS)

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
	@# It pins a pyarrow and a protobuf that Ray's versions exclude, and its envs need neither.
	$(BIN)/pip install -q -c constraints.txt --no-deps job-shop-lib
	touch $@

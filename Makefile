PYTHON ?= python3
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
# One thread for each worker: more would fight for the cores.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo check test lint docs install benchmark platforms lowest newest

demo: install
	$(BIN)/python recipes/demo.py

check: lint
	$(PYTEST) -m "not slow"

test: lint
	$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.recipes

docs: .venv/.docs
	$(BIN)/mkdocs build

# The quick tests, on the oldest release of each dependency that pyproject.toml allows, and on the newest of all.
platforms: lowest newest

lowest newest: BIN = .venv-$@/bin
lowest newest: %: .venv-%/.ready
	$(PYTEST) -m "not slow" $(ARGS)

.venv-lowest/.ready: RESOLUTION := lowest-direct
.venv-newest/.ready: RESOLUTION := highest
.venv-newest/.ready: override PYTHON := $(NEWEST_PYTHON)
.venv-lowest/.ready .venv-newest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install uv
	$(@D)/bin/uv pip install --python $(@D) --resolution $(RESOLUTION) --editable ".[test]"
	touch $@

benchmark: .venv-peers/.ready
	PATH="$(CURDIR)/.venv-peers/bin:$$PATH" python benchmarks/speed.py $(ARGS)

# TorchCP comes without torchsort, which it needs only for training, and which needs a compiler.
.venv-peers/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --editable . mapie==1.6.0 setvaluedprediction==0.0.6 torch_geometric transformers
	.venv-peers/bin/pip install --no-deps torchcp==1.2.1
	touch $@

# One stamp for each extra: .venv/.recipes, .venv/.docs and .venv/.dev.
.venv/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[$*]"
	touch $@

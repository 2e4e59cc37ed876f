PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench wheel-check

demo: $(VENV)/.base
	$(BIN)/catalog demo

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers get an environment of their own. LitData brings a torchvision that it can do without,
# and that does not import beside a CPU build of torch.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.bench
	.venv-bench/bin/python -c "import torchvision" 2>/dev/null || .venv-bench/bin/pip uninstall -qy torchvision
	.venv-bench/bin/python -m benchmarks $(ONLY)

wheel-check:
	PYTHON=$(PYTHON) bash .ci/wheel-check

$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -c constraints.txt -e ".[$*]"
	touch $@

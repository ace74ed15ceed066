PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install quickstart test lint test-slow benchmark check-gpu docs

install: $(INSTALLED)

# torch goes first, so that the Triton that its CUDA builds pin is the one installed.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlcore needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/python -m trainer.main --config-name quickstart $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/pytest -m 'not slow and not gpu and not engines' $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m 'slow and not gpu and not engines' $(ARGS)

$(VENV)/.benchmarks: $(INSTALLED)
	$(BIN)/pip install -c constraints.txt -e '.[benchmarks]'
	touch $@

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.step $(ARGS)

check-gpu: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.check_gpu

docs: $(INSTALLED)
	$(BIN)/python -m rlcore.settings.reference > docs/settings.md

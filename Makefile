PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(VENV)/bin

# An environment remembers its engine, so that later targets keep to that engine's versions.
HAS_ENGINE := $(shell cat $(VENV)/.engine 2>/dev/null)
ENGINE ?= $(HAS_ENGINE)
EXTERNAL := $(filter-out native,$(ENGINE))
ifneq ($(filter-out vllm sglang,$(EXTERNAL)),)
$(error ENGINE is vllm or sglang, not $(ENGINE))
endif
ifneq ($(filter-out $(EXTERNAL),$(HAS_ENGINE)),)
$(error $(VENV) has $(HAS_ENGINE), and engines pin different versions of torch. Use another folder: make VENV=.venv-$(ENGINE) ENGINE=$(ENGINE) ...)
endif
CONSTRAINTS := $(if $(EXTERNAL),constraints/$(EXTERNAL).txt,constraints.txt)
EXTRAS := dev$(addprefix $(shell echo ,),$(EXTERNAL))
INSTALLED := $(VENV)/.installed$(addprefix -,$(EXTERNAL))

.PHONY: install quickstart test lint test-slow test-kills test-engines benchmark check-gpu docs

install: $(INSTALLED)

# torch goes first, so that the Triton that its CUDA builds pin is the one installed.
# Its build is chosen to suit the NVIDIA driver, unless TORCH_BUILD names one.
$(INSTALLED): pyproject.toml $(CONSTRAINTS) constraints/common.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rlcore needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	torch=$$($(PYTHON) scripts/choose_torch.py $(CONSTRAINTS) --engine=$(EXTERNAL) --build=$(TORCH_BUILD)) && \
		$(BIN)/pip install -c $(CONSTRAINTS) $$torch
	$(BIN)/pip install -c $(CONSTRAINTS) -e '.[$(EXTRAS)]'
	echo $(EXTERNAL) > $(VENV)/.engine
	touch $@

quickstart: $(INSTALLED)
	$(BIN)/python -m trainer.main --config-name quickstart $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint
	$(BIN)/pytest -n $(JOBS) --dist loadfile -m 'not slow and not gpu and not engines' $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m 'slow and not gpu and not engines' $(ARGS)

test-kills: $(INSTALLED)
	$(BIN)/pytest tests/trainer/checkpoints/test_recovery.py -k random_moments $(ARGS)

# It installs nothing, so it runs in any environment that has the project, pytest and an engine.
test-engines:
	@$(BIN)/python -c 'import sys; from importlib.util import find_spec as has; sys.exit(not (has("vllm") or has("sglang")) and "$(VENV) has no engine: make install ENGINE=vllm, or sglang")'
	$(BIN)/python -m pytest -m '(engines or contract) $(if $(SLOW),,and not slow)' $(ARGS)

$(VENV)/.benchmarks: $(INSTALLED)
	$(BIN)/pip install -c $(CONSTRAINTS) -e '.[benchmarks]'
	touch $@

benchmark: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.step $(ARGS)

check-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.check_gpu $(ARGS)

docs: $(INSTALLED)
	$(BIN)/python -m rlcore.settings.reference > docs/settings.md

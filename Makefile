# Each target works alone on a fresh clone, and needs only Python 3.11 or later.
PYTHON ?= python3
ARGS ?=
JOBS ?= 2
# An interpreter that has TRL. The default is built when a target needs it.
TRL_PYTHON ?= .venv-trl/bin/python

# Tests start many interpreters, each of which would otherwise compile covey again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
READY := .venv/.ready
BACKENDS_READY := .venv/.backends
TRL_READY := $(if $(filter .venv-trl/bin/python,$(TRL_PYTHON)),.venv-trl/.ready)
CHECK_PYTHON = $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "covey needs Python 3.11 or later, but $(PYTHON) is: $$($(PYTHON) --version 2>&1)"; \
	echo "Name another one: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2

.PHONY: help quickstart test test-backends test-vllm test-cookbook test-trl soak lint docs bench bench-gpu

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

quickstart: $(READY) ## Train a small model at arithmetic; ARGS="seed=1" overrides settings
	$(BIN)/covey train arithmetic $(ARGS)

test: $(READY) ## Run the tests; ARGS goes to pytest
	$(BIN)/python -m pytest -n $(JOBS) $(ARGS)

test-backends: $(BACKENDS_READY) .venv-openenv/.ready ## Test the other back ends, the trackers, and the report in Chromium
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m backends $(ARGS)

test-vllm: $(READY) ## Test against a real vLLM: VLLM_URL=... or VLLM_PYTHON=...
	@test -n "$(VLLM_URL)$(VLLM_PYTHON)" || { echo "Set VLLM_URL or VLLM_PYTHON." >&2; exit 2; }
	COVEY_VLLM_URL=$(VLLM_URL) COVEY_VLLM_PYTHON=$(VLLM_PYTHON) $(BIN)/python -m pytest -m vllm $(ARGS)

test-cookbook: $(BACKENDS_READY) .venv-cookbook/.ready ## Run tinker-cookbook's recipes on covey serve
	COVEY_COOKBOOK=.venv-cookbook $(BIN)/python -m pytest -m cookbook tests/serve $(ARGS)

soak: $(READY) ## Kill a run 100 times, and watch memory over 1,000 steps
	$(BIN)/python -m pytest -m soak $(ARGS)

lint: $(BACKENDS_READY) ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

docs: $(READY) ## Write docs/settings.md from the settings' descriptions
	$(BIN)/python -m covey.config.reference docs/settings.md

bench: $(READY) $(TRL_READY) ## Measure speed and memory beside TRL
	$(BIN)/python -m benchmarks.speed --trl-python $(TRL_PYTHON) $(ARGS)

bench-gpu: $(READY) $(TRL_READY) ## Check the GPU kernels, and measure W4 beside TRL
	$(BIN)/python -m benchmarks.gpu --trl-python $(TRL_PYTHON) $(ARGS)

test-trl: $(READY) $(TRL_READY) ## Compare advantages and gradients with TRL's
	COVEY_TRL_PYTHON=$(TRL_PYTHON) $(BIN)/python -m pytest tests/peers $(ARGS)

$(READY): requirements.txt pyproject.toml
	@$(CHECK_PYTHON)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

$(BACKENDS_READY): $(READY) requirements-backends.txt
	DS_BUILD_OPS=0 DS_ACCELERATOR=cpu $(BIN)/python -m pip install -r requirements-backends.txt
	touch $@

.venv-cookbook/.ready: tests/serve/requirements-cookbook.txt $(READY)
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv-cookbook -r $<
	touch $@

.venv-openenv/.ready: tests/envs/requirements-openenv.txt $(READY)
	$(BIN)/python -m pip install --no-deps --upgrade --target .venv-openenv -r $<
	touch $@

.venv-trl/.ready: benchmarks/requirements.txt
	@$(CHECK_PYTHON)
	test -x .venv-trl/bin/pip || $(PYTHON) -m venv .venv-trl
	.venv-trl/bin/python -m pip install -r benchmarks/requirements.txt
	touch $@

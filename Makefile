PYTHON ?= python3
PIP_OPTIONS ?= --quiet
BIN := .venv/bin
# With torch_npu installed but no CANN a plain `import torch` fails, so it has its own environment.
NPU_BIN := .venv-npu/bin
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_OPTIONS)
SYSTEM := $(shell uname -s)

.PHONY: demo test test-cpu test-npu test-slow test-slow-cpu test-slow-npu lint bench

DEMO = npu-ext demo $(if $(MODEL),--model "$$MODEL")

demo: .venv/hf.stamp
	$(BIN)/$(DEMO)
ifeq ($(SYSTEM),Linux)
	@$(MAKE) --no-print-directory .venv-npu/hf.stamp
	$(NPU_BIN)/$(DEMO) --device npu
else
	@echo "$(OFF_LINUX)"
endif

# tests/tiers.py decides which tests are slow.
test: test-cpu test-npu
test-slow: test-slow-cpu test-slow-npu
test-cpu test-npu: TIER := not slow
test-slow-cpu test-slow-npu: TIER := slow

test-cpu test-slow-cpu: .venv/dev.stamp
	$(BIN)/$(PYTEST) -m "$(TIER)"

OFF_LINUX := Leaving out the simulated Ascend: torch_npu is only published for Linux.

ifeq ($(SYSTEM),Linux)
test-npu test-slow-npu: .venv-npu/test.stamp
	$(NPU_BIN)/$(PYTEST) -m "npu and $(TIER)"
else
test-npu test-slow-npu:
	@echo "$(OFF_LINUX)"
endif

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/hf.stamp
	$(BIN)/npu-ext bench attention

# torch comes first and pinned: asked for by range, pip may fetch a CUDA build of several GB.
define install
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PIP_OPTIONS) torch==2.13.0
	$(@D)/bin/pip install $(PIP_OPTIONS) --editable '.[$(1)]'
	touch $@
endef
comma := ,

.venv/%.stamp: pyproject.toml setup.py
	$(call install,$*)

.venv-npu/%.stamp: pyproject.toml setup.py
	$(call install,npu$(comma)$*)

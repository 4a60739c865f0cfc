PYTHON ?= python3
PIP_OPTIONS ?= --quiet
BIN := .venv/bin
# With torch_npu installed but no CANN a plain `import torch` fails, so it has its own environment.
NPU_BIN := .venv-npu/bin
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal $(PYTEST_OPTIONS)
SYSTEM := $(shell uname -s)

# For each release of torch, the torch_npu and transformers that are tested with it.
STACK_2.10 := 2.10.0.post4 5.5.4
STACK_2.11 := 2.11.0.post3 5.14.1
STACK_2.12 := 2.12.0.post3 5.20.2
STACK_2.13 := 2.13.0 5.27.1
STACK_2.14 := 2.14.0 5.27.1
USUAL_TORCH := 2.13

.PHONY: demo test test-cpu test-npu test-slow test-slow-cpu test-slow-npu lint bench
.PHONY: stack test-stack test-stack-slow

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
test-cpu test-npu test-stack: TIER := not slow
SLOW_TESTS ?= slow
test-slow-cpu test-slow-npu test-stack-slow: TIER := $(SLOW_TESTS)

test-cpu test-slow-cpu: .venv/dev.stamp
	$(BIN)/$(PYTEST) -m "$(TIER)"

OFF_LINUX := Leaving out the simulated Ascend: torch_npu is only published for Linux.

ifeq ($(SYSTEM),Linux)
test-slow-npu test-stack-slow: .venv-ascend/tools.stamp
test-npu test-slow-npu: .venv-npu/triton.stamp
	$(NPU_BIN)/$(PYTEST) -m "npu and $(TIER)"
else
test-npu test-slow-npu:
	@echo "$(OFF_LINUX)"
endif

TORCH_NPU = $(word 1,$(STACK_$(TORCH)))
TRANSFORMERS = $(word 2,$(STACK_$(TORCH)))

stack:
	$(if $(STACK_$(TORCH)),,$(error Pass one of $(sort $(patsubst STACK_%,TORCH=%,$(filter STACK_%,$(.VARIABLES))))))
	PYTHON='$(PYTHON)' PIP_OPTIONS='$(PIP_OPTIONS)' tests/build_stack.sh $(TORCH).0 $(TORCH_NPU) $(TRANSFORMERS)

# A failure on the CPU must not hide those of the simulator.
test-stack test-stack-slow: stack
	status=0; \
	.venv-stack/cpu/bin/python -m $(PYTEST) -m "$(TIER)" || status=1; \
	.venv-stack/npu/bin/python -m $(PYTEST) -m "npu and $(TIER)" || status=1; \
	exit $$status

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/hf.stamp
	$(BIN)/npu-ext bench attention

# torch comes first and pinned: asked for by range, pip may fetch a CUDA build of several GB.
define install
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(PIP_OPTIONS) torch==$(USUAL_TORCH).0
	$(@D)/bin/pip install $(PIP_OPTIONS) transformers==$(word 2,$(STACK_$(USUAL_TORCH))) --editable '.[$(1)]'
endef
comma := ,

.venv/%.stamp: pyproject.toml setup.py
	$(call install,$*)
	touch $@

.venv-npu/%.stamp: pyproject.toml setup.py
	$(call install,npu$(comma)$*)
	$(@D)/bin/pip install $(PIP_OPTIONS) --no-deps torch_npu==$(word 1,$(STACK_$(USUAL_TORCH)))
	touch $@

# The tests of the triton route need it. A CUDA build of torch has brought its own.
.venv-npu/triton.stamp: .venv-npu/test.stamp
	$(NPU_BIN)/pip show --quiet triton 2>/dev/null || $(NPU_BIN)/pip install $(PIP_OPTIONS) triton==3.7.1
	touch $@

# Huawei's Triton installs under the name of the other, and so do its two compilers.
TOOL = $(@D)/bin/pip install $(PIP_OPTIONS) --no-deps --upgrade --target $(@D)/$(1)
.venv-ascend/tools.stamp:
	$(PYTHON) -m venv $(@D)
	$(call TOOL,front) triton-ascend==3.2.0 pybind11
	$(call TOOL,1.0.0) ascendnpu-ir==1.0.0
	$(call TOOL,1.1.0) ascendnpu-ir==1.1.0
	touch $@

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/hf.stamp
	$(BIN)/npu-ext demo $(if $(MODEL),--model "$$MODEL")

test: .venv/dev.stamp
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/hf.stamp
	$(BIN)/npu-ext bench attention

# torch comes first and pinned: asked for by range, pip may fetch a CUDA build of several GB.
.venv/%.stamp: pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

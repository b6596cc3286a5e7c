PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test gpu lint

demo: .venv/installed
	$(BIN)/argand demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# In the present environment, which needs a CUDA build of PyTorch, pytest and ".[cuda]".
gpu:
	$(PYTHON) -m pytest tests/test_cuda.py
	$(PYTHON) benchmarks/gpu.py

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-test: .venv/installed
	$(INSTALL) '.[test]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test gpu lint

demo: .venv/installed
	$(BIN)/argand demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# In the present environment, which needs a CUDA build of PyTorch and pytest. Sionna is optional.
GPU_TESTS := $(addprefix tests/test_,cuda.py cuda_kernels.py cuda_simulation.py hardware_twins.py ldpc.py mixed_grids.py sync_twins.py twins.py)
gpu:
	$(PYTHON) -m pytest --quiet -m gpu $(GPU_TESTS)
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

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow test-windows lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev,batch,federate,heic,jax,onnx,webgpu]"
	touch $@

demo: install
	$(BIN)/oxteam demo

# Three at once, as many tests wait on timeouts; with bytecode, as they start hundreds of processes.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m "slow and not large_memory"
	$(BIN)/pytest -m large_memory

# WINDOWS_PYTHON is a program that runs Windows' python.exe under Wine, with this checkout installed.
test-windows: install
	$(if $(WINDOWS_PYTHON),,$(error Give WINDOWS_PYTHON=PROGRAM; docs/architecture.md says what it must be))
	OXTEAM_WINDOWS_PYTHON="$(WINDOWS_PYTHON)" $(BIN)/pytest tests/windows

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/lint-imports

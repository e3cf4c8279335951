PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet

# The tests also run the BF16 kernels over plain AVX-512, for processors without the instruction.
TEST_BUILD := --config-settings=cmake.define.RITORNO_EMULATE_BF16=ON

.PHONY: install serve test lint format check-install check-kernels clean

install: .venv/installed

# Pass flags as in: make serve ARGS="Qwen/Qwen3-0.6B --port 8080"
serve: .venv/installed
	$(BIN)/ritorno serve $(ARGS)

test: .venv/installed-for-tests
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-for-tests
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

check-install: .venv/installed-for-tests
	$(BIN)/python -m pytest tests/packaging/check_install.py

check-kernels: .venv/installed-for-tests
	$(BIN)/python tests/cuda/check_compilation.py

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing Ritorno into .venv; compiling the kernels takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/installed-for-tests: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing Ritorno and its test tools into .venv; this takes a few minutes."
	$(PIP) --editable '.[test,lint]' $(TEST_BUILD)
	@touch .venv/installed $@

PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
ALL_CPP := $(NATIVE) $(wildcard tests/native/*.cpp benchmarks/*.cpp)
PIP := $(BIN)/python -m pip install --disable-pip-version-check --quiet

# The tests start the command hundreds of times, and would compile its modules each time.
unexport PYTHONDONTWRITEBYTECODE

# Which kernels to compile. CMakeLists.txt explains the values.
SETS := --config-settings=cmake.define.RITORNO_SETS

.PHONY: install install-dev serve test test-all lint format check-install check-kernels check-all-kernels check-gpu-dry \
  check-gpu-families check-memory check-races check-all-sets check-arm check-oldest check-parsers \
  check-clients clean

install: .venv/installed

# With the tools of the tests, and the benchmarks' probes of the hardware.
install-dev: .venv/installed-for-tests

# Pass flags as in: make serve ARGS="Qwen/Qwen3-0.6B --port 8080"
serve: .venv/installed
	$(BIN)/ritorno serve $(ARGS)

# In the order of the files, so that Ray's long test does not run last and alone.
test: .venv/installed-for-tests build/flashinfer
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
	  --no-loadscope-reorder $(ARGS)

# With every case of the sweeps that `test` only samples.
test-all:
	RITORNO_ALL_CASES=1 $(MAKE) test

# The tests read its functions' signatures from the wheel.
build/flashinfer: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --dest $@ flashinfer-python==0.7.8

lint: .venv/installed-for-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@$(BIN)/clang-format --dry-run --Werror $(ALL_CPP)

format: .venv/installed-for-tests
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(ALL_CPP)

check-install: .venv/installed-for-tests
	$(BIN)/python -m pytest tests/packaging/check_install.py -k "$(INSTALLS)"

COMPILE := $(BIN)/python tests/cuda/check_compilation.py
check-kernels: .venv/installed-for-tests
	$(COMPILE) --capabilities 90

# Under the newest Triton, the oldest that the CUDA back end allows, and that of torch 2.14.
check-all-kernels: .venv/installed-for-tests build/triton-3.6.0 build/triton-3.8.0
	$(COMPILE) --complete
	PYTHONPATH=build/triton-3.6.0 $(COMPILE) --complete
	PYTHONPATH=build/triton-3.8.0 $(COMPILE) --complete

build/triton-%: | $(BIN)/python
	$(PIP) --no-deps --no-compile --target $@ triton==$*

check-gpu-dry: .venv/installed-for-tests
	$(BIN)/python -m tests.gpu build/gpu-dry-run --dry-run $(ARGS)

check-gpu-families: .venv/installed-for-tests
	RITORNO_ALL_FAMILIES=1 $(MAKE) check-gpu-dry ARGS="--stages families"

# The kernels' tests under AddressSanitizer and UBSan, on a build of its own that borrows .venv's
# packages. It needs GCC.
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -O1
check-memory: .venv/installed-for-tests
	$(BIN)/python -m venv --clear --without-pip build/sanitized
	$(PIP) --no-deps --ignore-installed --prefix build/sanitized . $(SETS)=tests \
	  --config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE="$(SANITIZE)"
	echo $(CURDIR)/.venv/lib/*/site-packages > "$$(echo build/sanitized/lib/*/site-packages)/venv.pth"
	ASAN_OPTIONS=detect_leaks=0 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  build/sanitized/bin/python -m pytest --capture=sys -k "not cuda" tests/devices tests/engine

# The servers of these tests run with each dependency at its lower bound.
check-oldest: .venv/installed-for-tests
	$(BIN)/python -m venv --clear build/oldest
	build/oldest/bin/pip install --quiet . $(SETS)=native \
	  $$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	RITORNO_SERVER_PYTHON=$(CURDIR)/build/oldest/bin/python \
	  $(MAKE) test ARGS="tests/server tests/cli/test_examples.py"

# It needs npm, and fetches Codex and Claude Code. They then run where there is only loopback.
check-clients: .venv/installed-for-tests
	npm install --silent --prefix build/clients @openai/codex @anthropic-ai/claude-code
	unshare --net --pid --fork --kill-child --mount-proc --map-root-user $(BIN)/python \
	  tests/support/namespace.py $(BIN)/python -m pytest tests/server/check_clients.py

check-parsers: .venv/installed-for-tests
	RITORNO_SWEEP_TIMES=100 $(BIN)/python -m pytest tests/test_parsers.py tests/api/test_dialects.py

check-races:
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -fsanitize=thread -Icsrc -o build/thread_pool_races \
	  tests/native/thread_pool_races.cpp csrc/thread_pool.cpp
	build/thread_pool_races

# Compiles what a wheel holds, which includes the sets that this processor cannot run.
check-all-sets: | $(BIN)/python
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel . $(SETS)=all

check-arm: .venv/installed-for-tests
	tests/native/check_arm.sh

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(PIP) --upgrade pip

.venv/installed: pyproject.toml CMakeLists.txt $(NATIVE) | $(BIN)/python
	@echo "Installing Ritorno into .venv; compiling this processor's kernels takes a minute or two."
	$(PIP) --editable . $(SETS)=native
	@touch $@

.venv/installed-for-tests: pyproject.toml CMakeLists.txt $(NATIVE) benchmarks/probes.cpp | $(BIN)/python
	@echo "Installing Ritorno and its test tools into .venv; this takes a few minutes."
	$(PIP) --no-compile --editable '.[test,lint]' $(SETS)=tests \
	  --config-settings=cmake.define.RITORNO_PROBES=ON
	@touch .venv/installed $@

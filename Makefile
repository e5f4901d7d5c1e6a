PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CXX_FILES = $(shell find aie_kernels tests -name '*.cc' -o -name '*.h' -o -name '*.hpp')
SAMPLE := build/golden/checkpoints/gptq-4bit-g32-actorder-asym

# Many tests start Python anew, and would each compile the whole package.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-all lint format packages sanitize toolchain clean

# Check every operator on the layers of a real GPTQ checkpoint, and then generate with that tiny model.
run: $(VENV)/.installed $(SAMPLE)
	$(BIN)/iron selftest $(SAMPLE)
	$(BIN)/iron generate $(SAMPLE) "t5 t6 t7" --max-new-tokens 16 --temperature 0

# For example: make test ARGS="--backend npu -n 0"
test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# With the tests marked `extensive` and `exhaustive`.
test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --dist worksteal -m "" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python scripts/check_imports.py
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

# Install the wheel, the sdist and the git URL, each into an empty environment, and self-test them.
packages: $(VENV)/.installed-dev
	$(BIN)/python scripts/check_packages.py

# The kernels and the executors under the sanitizers. It needs gcc's libasan. `cpu` loads unaligned on purpose.
sanitize: $(VENV)/.installed-dev
	IRON_CXX="-fsanitize=address,undefined -fsanitize-trap=undefined -fno-sanitize=alignment -fsanitize-address-use-after-return=never" \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	$(BIN)/pytest -n auto --dist worksteal -m "" tests/operators $(ARGS)

# mlir-aie and Peano, for the NPU.
toolchain: $(VENV)/.installed
	$(BIN)/pip install -r requirements-toolchain.txt

clean:
	rm -rf build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@ $(VENV)/.installed

$(SAMPLE): tests/data/golden.tar.xz | $(BIN)/pip
	$(BIN)/python -m tarfile --extract $< build/golden
	touch $@

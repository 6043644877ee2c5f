PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
OUT ?= runs/quickstart-$(shell date +%Y%m%d-%H%M%S)

# On Linux, PyPI's torch brings several GB of CUDA libraries, which are of no use without a GPU.
# Where pip's own sources lack the CPU build, uv knows where PyTorch publishes it.
TORCH := torch==2.13.0

.PHONY: quickstart test lint install

quickstart: $(INSTALLED)
	$(BIN)/doomcut run quickstart --out $(OUT)

test: $(INSTALLED)
	$(BIN)/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@echo "Installing into .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install -q '$(TORCH)+cpu' 2>/dev/null || \
		{ $(BIN)/pip install -q uv && $(BIN)/uv pip install -p $(BIN)/python --torch-backend cpu '$(TORCH)'; }; \
	fi
	@$(BIN)/pip install -q -e '.[dev]'
	@touch $@

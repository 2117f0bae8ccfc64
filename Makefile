# Every target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# The two builds of faiss share file names, and installing cxrflow again brings the CPU one back.
SWAP_FAISS = $(BIN)/pip uninstall --quiet --yes faiss-cpu faiss-gpu && $(BIN)/pip install --quiet faiss-gpu
KEEP_FAISS_GPU = if $(BIN)/pip show faiss-gpu >/dev/null 2>&1; then $(SWAP_FAISS); fi

.PHONY: demo install test test-quick soak bench lint faiss-gpu

demo: install
	$(BIN)/cxrflow demo

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

test-quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

soak: $(VENV)/.installed-dev
	CXRFLOW_SOAK=1 $(BIN)/python -m pytest --numprocesses 2 tests/faults $(ARGS)

bench: install
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(KEEP_FAISS_GPU)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faiss-gpu: install
	$(SWAP_FAISS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	$(KEEP_FAISS_GPU)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(KEEP_FAISS_GPU)
	touch $@

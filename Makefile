PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: setup demo test gpu

setup: $(VENV)/.installed

demo: setup
	$(BIN)/sciray demo

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# It installs nothing, so that it works offline. BIN names another environment.
# The benchmarks run even after a failed test, which still fails the target.
gpu:
	$(BIN)/python -c "import torch; print(torch.cuda.get_device_name())"
	OMP_NUM_THREADS=2 $(BIN)/python -m pytest --quiet -k cuda -p tests.support.optional_libraries \
	--numprocesses 4 --dist loadfile; tests=$$?; \
	$(BIN)/python examples/benchmarks/everything.py --parts ct nlos terrain kernels --sizes paper --headlines \
	&& exit $$tests

$(VENV)/.installed: .python-version pyproject.toml sciray.pth scripts/system-packages.sh
	PYTHON=$(PYTHON) sh scripts/system-packages.sh
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

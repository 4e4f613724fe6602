PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The oldest supported releases, laid over the environment.
OLDEST := $(VENV)/oldest

.PHONY: demo test test-oldest test-install lint bench gpu sanitize

demo: $(VENV)/.core
	$(BIN)/disco-kernels demo

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 $(ARGS)

# The newer releases underneath still advertise their pytest plugins, which must not load.
test-oldest: $(VENV)/.dev $(OLDEST)/.done
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest --disable-plugin-autoload -p xdist -n 2 \
		tests/kernels tests/ops tests/models tests/runtime tests/lenses tests/distributed $(ARGS)

test-install: $(VENV)/.dev
	$(BIN)/pytest -m install $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# steering-vectors asks for an older Transformers, but runs on this one.
bench: $(VENV)/.dev
	$(INSTALL) --no-deps steering-vectors
	$(BIN)/pytest benchmarks $(ARGS)

# In the environment that it finds: a borrowed GPU machine may have no network.
gpu:
	$(if $(wildcard $(VENV)/.dev),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_run $(ARGS)

# Without the caching allocator, a stray access cannot land in a neighbouring tensor unnoticed.
sanitize: $(VENV)/.dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(BIN)/pytest tests/ops tests/kernels -k "not graph and not billion and not compile" $(ARGS)

$(VENV)/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(INSTALL) -c constraints.txt -e ".[test,lint]"
	touch $@

# Triton 3.6.0's interpreter needs a NumPy before 2.4.
$(OLDEST)/.done: $(VENV)/.core
	rm -rf $(OLDEST)
	$(INSTALL) --no-warn-conflicts --target $(OLDEST) transformers==5.17.0 triton==3.6.0 "numpy<2.4"
	touch $@

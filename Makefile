PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
# The oldest supported releases, laid over the environment.
OLDEST := $(VENV)/oldest
# vLLM has requirements of its own. With a GPU, name the Python of an environment that has the `vllm` extra.
SERVING := $(VENV)/serving
DISCO_VLLM_PYTHON ?= $(abspath $(SERVING))/bin/python
# Its makers' newest release, laid over the CPU build.
VLLM := 0.36.0
VLLM_SAMPLE := -k "(test_a_batch and (llama or gemma2)) or (test_compiled and llama) or test_server and not crowd"
PARALLEL := -n 2 --dist worksteal
STATIC_SAMPLES := tests/kernels/test_triton_compiles.py::test_a_sample_of_launches
# These test our own logic, on top of what the other tests show of a release.
ANY_RELEASE := models/test_export_modes.py models/test_modes.py runtime/test_lower_layers.py lenses/test_tuned.py
# httpcore2 2.19 cannot connect if the environment sets this to more than 24 days.
export HF_HUB_ETAG_TIMEOUT := 300

.PHONY: demo test test-oldest test-serving test-serving-newest test-install lint bench gpu sanitize

demo: $(VENV)/.core
	$(BIN)/disco-kernels demo

test: $(VENV)/.dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

# Only what depends on a release. Transformers' side is tested without Triton's slow interpreter, and Triton's without
# a model. The newer releases underneath still advertise their pytest plugins, which must not load.
test-oldest: $(VENV)/.dev $(OLDEST)/.done
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest --disable-plugin-autoload -p xdist $(PARALLEL) \
		tests/test_compat.py tests/models tests/runtime tests/lenses tests/kernels/test_triton_attention.py \
		tests/kernels/test_triton_qkv.py tests/ops/test_vocabulary.py $(STATIC_SAMPLES) \
		$(addprefix --ignore=tests/,$(ANY_RELEASE)) \
		-k "(test_triton_ or test_vocabulary or not (triton or cublas)) and not (inductor or rope_scaling)" $(ARGS)

test-serving: $(VENV)/.dev $(if $(findstring $(abspath $(SERVING)),$(DISCO_VLLM_PYTHON)),$(SERVING)/.done)
	DISCO_VLLM_PYTHON=$(DISCO_VLLM_PYTHON) $(BIN)/pytest -m serving tests/serving $(ARGS)

# A sample, since its GPU runner's Triton kernels are interpreted here.
test-serving-newest: $(VENV)/.dev $(SERVING)-$(VLLM)/.done
	DISCO_VLLM_PYTHON=$(abspath $(SERVING))/bin/python DISCO_VLLM_OVERLAY=$(abspath $(SERVING)-$(VLLM)) \
		$(BIN)/pytest -m serving tests/serving $(VLLM_SAMPLE) $(ARGS)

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

$(SERVING)/.done: pyproject.toml tests/serving/install.py
	$(PYTHON) -m venv --clear $(SERVING)
	$(SERVING)/bin/python tests/serving/install.py
	touch $@

$(SERVING)-$(VLLM)/.done: $(SERVING)/.done
	rm -rf $(@D)
	$(SERVING)/bin/python tests/serving/install.py $(VLLM) $(@D)
	touch $@

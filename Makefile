PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release of torch that the tests are written against.
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)

# The tests spend much of their time waiting, so there are two workers for each core, up to eight.
WORKERS ?= $(shell $(PYTHON) -c "import os; print(min(8, 2 * os.cpu_count()))")

.PHONY: demo test bench campaign lint format

demo: $(VENV)/.demo
	$(BIN)/rankrun --config configs/demo.toml

test: $(VENV)/.compiled $(VENV)/.model $(VENV)/.libtpu $(VENV)/xla/python
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup

# Each figure beside its target. It wants an idle machine.
bench: $(VENV)/.compiled
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/scale.py $(if $(filter 0,$(shell id -u)),--namespaces)
	$(BIN)/python benchmarks/watch.py polling
	$(BIN)/python benchmarks/scan.py
	$(BIN)/python benchmarks/rehearsal.py --large

# It needs root, and takes most of an hour on two cores.
campaign: $(VENV)/.compiled
	PYTHONPATH=tests $(BIN)/python -m campaign fuzz 10000
	PYTHONPATH=tests $(BIN)/python -m campaign faults 224
	PYTHONPATH=tests $(BIN)/python -m campaign healthy 200 --at-once 4

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# With other goals it waits for their pip, since two at once would spoil the environment.
$(VENV)/.demo: pyproject.toml | $(BIN)/pip $(if $(filter-out demo,$(MAKECMDGOALS)),$(VENV)/.dev)
	$(BIN)/pip install -q -e . numpy $(TORCH)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -e '.[dev]'
	touch $@ $(VENV)/.demo

# pip would compile one file at a time, and also the libraries' own tests and a thousand unused models.
$(VENV)/.compiled: $(VENV)/.dev
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/[^/]+/' $(VENV)/lib
	touch $@

# The tests themselves stay offline. Without this model, the one that needs it is skipped.
$(VENV)/.model: $(VENV)/.dev
	-$(BIN)/hf download --quiet distilbert/distilgpt2 config.json model.safetensors tokenizer.json \
		tokenizer_config.json vocab.json merges.txt && touch $@

# The TPU compiler, in the release that jax[tpu] asks for. It is kept off the import path, where every test of
# JAX would find it. On a machine that has no build of it, the tests that need it are skipped.
$(VENV)/.libtpu: $(VENV)/.dev
	-$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/libtpu \
		"$$(grep -hom1 'libtpu==[0-9.*]*' $(VENV)/lib/*/site-packages/jax-*.dist-info/METADATA)" && touch $@

# torch-xla needs its own release of torch, and conda-forge has a CPU build of that. Without micromamba,
# the tests that need it are skipped.
$(VENV)/xla/python: pyproject.toml | $(BIN)/pip
	-micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.12 'pytorch=2.9.*=cpu_generic*' pip \
		&& $(@D)/bin/python -m pip install -q torch-xla==2.9.0 -e . \
		&& install tests/harness/xla-python $@

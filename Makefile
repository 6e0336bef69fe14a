# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
EXAMPLE ?= ppo
MINUTES ?= 5
# Only from the command line, as in `make test DEVICE=cuda`, and not from the environment.
DEVICE :=
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --max-worker-restart 0
# What `make compat` tries, as Python-torch: the oldest supported pair and the newest.
VERSIONS ?= 3.10-2.11.0 3.14-2.14.1
COMPAT_DIR ?= .compat
COMPAT_TESTS ?= tests/trace tests/test_fingerprints.py tests/test_host.py \
	tests/collect/test_hook.py tests/update/test_own_loop.py tests/value/test_fast_gae.py \
	tests/loop/test_checkpoints.py
CONDA ?= $(if $(shell command -v micromamba),micromamba,conda)

.PHONY: demo test quick compat fingerprints fuzz lint docs bench

# The extra that an example needs, if that is not just "examples".
EXTRA_ppo_mujoco := mujoco
EXTRA_dqn_atari := atari
EXTRA_with_hydra := hydra
EXTRA_dqn_ray := ray

demo: $(VENV)/.has-$(or $(EXTRA_$(EXAMPLE)),examples)
	$(BIN)/python examples/$(EXAMPLE).py $(ARGS)

test: $(VENV)/.has-test
ifdef DEVICE
	$(BIN)/python -m pytest tests/devices --device $(DEVICE) $(ARGS)
else
	$(PYTEST) $(ARGS)
endif

quick: $(VENV)/.has-test
	$(PYTEST) -m "not slow" $(ARGS)

fuzz: $(VENV)/.has-test
	$(BIN)/python -m tests.fuzz --minutes $(MINUTES) $(ARGS)

compat: $(VERSIONS:%=compat-%)

compat-%: $(COMPAT_DIR)/%/.has-test
	$(COMPAT_DIR)/$*/bin/python -m pip list | grep -iE '^(torch|torchrl|tensordict|gymnasium|num..) '
	PYTHONPATH="$(CURDIR)" $(COMPAT_DIR)/$*/bin/python -m pytest $(COMPAT_TESTS) $(ARGS)

fingerprints: $(VENV)/.has-test
	$(BIN)/python -m tests.bypassed

lint: $(VENV)/.has-test
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

docs: $(VENV)/.has-docs
	$(BIN)/python -m sphinx --fail-on-warning docs docs/_build

bench: $(VENV)/.has-bench
ifdef DEVICE
	$(BIN)/python benchmarks/training.py --device $(DEVICE) $(ARGS)
else
	$(BIN)/python benchmarks/estimator.py
	$(BIN)/python benchmarks/sampler.py
	$(BIN)/python benchmarks/throttle.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/resume.py
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/programs.py
	$(BIN)/python benchmarks/atari.py
	$(BIN)/python benchmarks/limiter.py
endif

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) scripts/make_venv.py $(VENV)

.PRECIOUS: $(COMPAT_DIR)/%/.has-test $(COMPAT_DIR)/%/bin/python

$(COMPAT_DIR)/%/.has-test: setup.cfg | $(COMPAT_DIR)/%/bin/python
	$(@D)/bin/python -m pip install --no-compile --no-cache-dir --editable ".[test]" \
		torch==$(lastword $(subst -, ,$*))
	touch $@

$(COMPAT_DIR)/%/bin/python:
	$(CONDA) create --yes --prefix $(abspath $(COMPAT_DIR)/$*) --override-channels \
		--channel conda-forge python=$(firstword $(subst -, ,$*)) pip

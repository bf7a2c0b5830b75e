PYTHON ?= python3
TARGET ?= LINUX_X86_64_INTEL_GRAPHICS
VENV := .venv
BIN := $(VENV)/bin
TOOLS := $(VENV)/tools
TRITON ?= $(VENV)/triton
CHECK := PYTHONPATH=tests/helpers:tests/long $(BIN)/python
QUICK_TESTS := $(addprefix tests/,artifact codegen packaging passes request tables unpack importer/test_operators.py)

.PHONY: demo test test-quick lint lint-deploy test-image test-watch test-browser test-long test-operators test-windows
.PHONY: test-targets test-conformance test-random test-scale test-exports test-install test-triton benchmark
.PHONY: test-sweeps test-sweep-sklearn test-sweep-pytorch test-sweep-tensorflow test-sweep-tflite
.PHONY: test-generators test-hub test-sagemaker test-sweep-keras test-sweep-huggingface test-arm-loops

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py build/demo

test: $(VENV)/.dev $(VENV)/timm
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-quick: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 $(QUICK_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-deploy: $(VENV)/.dev $(TOOLS)
	$(BIN)/hadolint Dockerfile
	$(TOOLS)/bin/actionlint examples/deploy/github-actions.yml
	$(TOOLS)/bin/docker-compose -f examples/deploy/compose.yaml config --quiet
	$(BIN)/kubernetes-validate --strict examples/deploy/kubernetes-job.yaml

test-image: $(VENV)/.dev
	sh tests/long/build_image.sh build/image --build-arg FRAMEWORKS=$(FRAMEWORKS)
	$(BIN)/pytest -qs tests/long/check_image.py

test-watch test-browser test-hub test-generators: test-%: $(VENV)/.dev
	$(BIN)/pytest -qs tests/long/check_$*.py

test-arm-loops: $(VENV)/.dev
	$(BIN)/pytest -qs tests/long/check_arm_loops.py

test-sagemaker: $(VENV)/.dev $(VENV)/sagemaker-2/.ready $(VENV)/sagemaker-3/.ready
	$(BIN)/pytest -q tests/long/check_sagemaker_sdk.py

test-triton: $(VENV)/.dev $(TRITON)/.ready
	NEO_PYTHON=$(abspath $(BIN))/python $(TRITON)/bin/pytest -q --noconftest tests/long/check_triton.py

test-long: $(VENV)/.dev
	NEO_TEST_LONG=1 $(BIN)/pytest -q -n auto --seeds 10

test-operators: $(VENV)/.dev
	NEO_TEST_TARGET=$(TARGET) $(BIN)/pytest -q -n auto tests/importer/test_*operators.py

test-windows: $(VENV)/.dev
	mkdir -p build
	NEO_WINE=wine WINEPREFIX=$(CURDIR)/build/wine WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= \
		$(BIN)/pytest -q tests/targets/test_targets.py -k wine

test-targets: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/targets.py

test-conformance: $(VENV)/.dev
	$(CHECK) -m conformance

test-random: $(VENV)/.dev
	$(CHECK) -m random_graphs

test-sweeps: $(addprefix test-sweep-,sklearn pytorch tensorflow tflite keras huggingface)

test-sweep-pytorch test-sweep-tensorflow test-sweep-tflite: test-sweep-%: $(VENV)/.dev
	$(CHECK) -m sweeps.$*_operators

test-sweep-sklearn: $(VENV)/.dev
	$(CHECK) -m sweeps.sklearn_estimators

test-sweep-keras: $(VENV)/.dev
	$(CHECK) -m sweeps.keras_layers

test-sweep-huggingface: $(VENV)/.dev
	$(CHECK) -m sweeps.huggingface_models

test-scale: $(VENV)/.base
	$(BIN)/python benchmarks/scale.py

test-exports: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/exports.py

test-install: $(VENV)/.base
	sh tests/long/fresh_install.sh $(BIN)/python

benchmark: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/hub_models.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/generation_cost.py
	$(BIN)/python benchmarks/precision.py
	$(BIN)/python benchmarks/precision.py --avx2
	$(BIN)/python benchmarks/portable.py
	$(BIN)/python benchmarks/first_result.py
	$(BIN)/python benchmarks/forests.py
	$(BIN)/python benchmarks/churn.py
	$(BIN)/python benchmarks/compile_cost.py
	$(BIN)/python benchmarks/repeated_job.py
	$(BIN)/python benchmarks/predict.py
	$(BIN)/python benchmarks/predict_s3.py
	$(BIN)/python benchmarks/job_server.py
	$(BIN)/python benchmarks/serve.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(TOOLS): | $(BIN)/python
	micromamba create -qy -p $(abspath $@) -c conda-forge actionlint docker-compose

# timm needs torchvision, which breaks other imports beside a PyTorch from another index. So they are kept apart.
$(VENV)/timm: | $(BIN)/python
	$(BIN)/pip install -q --no-deps --target $@ timm torchvision==0.28.0 pillow

# Triton's Python backend is built against numpy 1, so it has an environment of its own.
$(TRITON)/.ready: | $(BIN)/python
	$(BIN)/python -m venv $(TRITON)
	$(TRITON)/bin/pip install -q nvidia-pytriton==0.7.0 'numpy<2' pytest
	touch $@

# The SDK's two versions exclude each other, and both want an older protobuf than TensorFlow does.
$(VENV)/sagemaker-2/.ready: PACKAGES = 'sagemaker>=2.257,<3'
$(VENV)/sagemaker-3/.ready: PACKAGES = 'sagemaker-core>=2.27,<3' six
$(VENV)/sagemaker-%/.ready: | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install -q $(PACKAGES)
	touch $@

$(VENV)/.base: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

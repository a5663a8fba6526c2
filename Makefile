# Each target installs what it needs into $(VENV) first. ARGS goes to pytest, the fuzzer or the benchmarks.

VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN = $(VENV)/bin
TOSA = $(VENV)/tosa
ARM ?= $(VENV)/arm
INSTALL = $(BIN)/python -m pip install --disable-pip-version-check --quiet --editable

.PHONY: demo test test-models test-arm fuzz bench lint reference
.PRECIOUS: $(VENV)/.installed-%

demo: $(VENV)/.installed
	$(BIN)/pirkit demo

# Many tests start a process, which under PYTHONDONTWRITEBYTECODE would compile the source anew.
test: $(VENV)/.installed-test $(TOSA)/.installed
	$(BIN)/python -m compileall -q pir prim_rules passes pirkit
	$(BIN)/python -m pytest $(ARGS)

test-models: $(VENV)/.installed-test $(TOSA)/.installed
	$(BIN)/python -m pytest -m 'models and not slow' $(ARGS)

# Three Arm CPUs: without dot products, with them, and with i8mm too. Emulating pointer authentication is slow.
ARM_TEST = $(ARM)/bin/python -m pytest -p tests.arm.sampling
ARM_BYTES = tests/native/test_products.py tests/backend/test_product_forms.py -k 'every_pair or recognised or multiplies or dequantised'
test-arm: $(ARM)/.installed
	QEMU_CPU=cortex-a72 $(ARM_TEST) $(ARM_BYTES) $(ARGS)
	QEMU_CPU=neoverse-n1 $(ARM_TEST) $(ARM_BYTES) $(ARGS)
	QEMU_CPU=max,pauth=off $(ARM_TEST) tests/native tests/backend tests/arm/rule_samples.py $(ARGS)

fuzz: $(VENV)/.installed-test
	$(BIN)/python -m tests.fuzz $(ARGS)

bench: $(VENV)/.installed-bench $(VENV)/.peers
	$(BIN)/python -m bench $(or $(ARGS),--write-docs)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/.installed
	$(BIN)/python -m tests.surface

$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "pirkit needs Python 3.11 or later; name one with PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/.installed

# Without their dependencies, which for OpenVINO are NumPy and a telemetry package. The builder exports SmolLM2.
$(VENV)/.peers: | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --no-deps openvino onnxruntime-genai
	@touch $@

# TOSA's validator and reference model pin other versions of NumPy and ml_dtypes, so they get their own environment.
$(TOSA)/.installed: | $(BIN)/pip
	$(BIN)/python -m venv $(TOSA)
	$(TOSA)/bin/python -m pip install --disable-pip-version-check --quiet --only-binary :all: 'tosa-tools==2026.11.*' \
		&& touch $@ || echo "could not install tosa-tools; the tests that need it are skipped" >&2

$(ARM)/.installed: pyproject.toml tests/arm/install.sh | $(BIN)/pip
	tests/arm/install.sh $(ARM) $(BIN)/python
	@touch $@

PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cpu
# The frameworks' GPU wheels want different CUDA versions, so there each gets an environment.
ENVS ?= $(if $(filter gpu,$(DEVICE)),two,one)
WORKERS ?= $(if $(filter gpu,$(DEVICE)),$(if $(word 2,$(shell nvidia-smi --query-gpu=uuid --format=csv,noheader)),2,1),2)
BIN := $(VENV)/bin
DEMO := compare experiment=quickstart layout.workers=$(WORKERS) layout.device=$(DEVICE)

.PHONY: demo test test-quick lint setup setup-one setup-two bench ports

demo: setup
ifeq ($(ENVS),two)
	$(VENV)-torch/bin/twinrun $(DEMO) python.tf=$(VENV)-tf/bin/python
else
	$(BIN)/twinrun $(DEMO)
endif

test: setup-one
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

# The tests that launch no workers. They need no Horovod.
test-quick: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile -m "not launcher"

# All the parts of benchmarks/targets.py, or those in PARTS.
bench: setup-one
	$(BIN)/python -m benchmarks.targets $(PARTS) $(KEYS)

# Ports each family of keras.applications, or those in NAMES, and times a written port.
ports: $(VENV)/installed
	$(BIN)/python -m benchmarks.ports $(NAMES)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: setup-$(ENVS)

setup-one: $(VENV)/installed
	$(BIN)/python -m runners.install_horovod

setup-two: $(VENV)-tf/installed-$(DEVICE) $(VENV)-torch/installed-$(DEVICE)
	$(VENV)-tf/bin/python -m runners.install_horovod layout.device=$(DEVICE)
	$(VENV)-torch/bin/python -m runners.install_horovod layout.device=$(DEVICE)

define new_environment
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("twinrun needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
endef

$(VENV)/installed: pyproject.toml constraints.txt
	$(new_environment)
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# All the dependencies but the other framework's.
other_tf := "torch", "lightning"
other_torch := "tensorflow", "keras"
extra_tf_gpu := 'tensorflow[and-cuda]'

$(VENV)-%/installed-$(DEVICE): pyproject.toml constraints.txt
	$(new_environment)
	$(PYTHON) -c 'import tomllib; [print(d) for d in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"] if not d.startswith(($(other_$*)))]' > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --constraint constraints.txt --requirement $(@D)/requirements.txt $(extra_$*_$(DEVICE))
	$(@D)/bin/python -m pip install --no-deps --editable .
	touch $@

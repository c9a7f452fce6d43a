PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
TOOLS := .venv/.installed-for-tests
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
MOE := $(BIN)/python -m moe_lightning

.PHONY: train test lint test-slow test-slurm test-stops test-browser test-gpu bench bench-gpu gpu-report bench-data contest compare forecast experiment install docs

# Flags go in ARGS: make train ARGS="--data.source my.txt"
train: $(READY)
	@$(MOE) fit --config configs/quickstart.yaml $(ARGS)

install: $(READY)

$(READY): pyproject.toml constraints.txt hatch_build.py $(wildcard moe_lightning/kernels/native/*.h)
	@echo "Installing into .venv. This happens once, and takes a few minutes."
	@$(PYTHON) -c "import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit('This needs Python 3.11 to 3.14. Name one, as in: make PYTHON=python3.13')"
	@$(PYTHON) -m venv .venv
	@$(PIP) -e ".[transformers]"
	@$(BIN)/python -c "from moe_lightning.kernels.native.library import describe_kernels; print('Installed, with', describe_kernels())"
	@touch $@

$(TOOLS): $(READY)
	@$(PIP) -e ".[test]"
	@touch $@

test: lint
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test-slow: $(TOOLS)
	$(BIN)/python -m pytest -m slow $(ARGS)

# Needs root, and the packages that the script names.
test-slurm: $(TOOLS)
	tests/parallel/with_slurm.sh $(BIN)/python -m pytest -m slurm tests/parallel tests/study $(ARGS)

# 100 signals and kills at random moments. SEED=1 draws others. Needs Linux.
test-stops: $(TOOLS)
	$(BIN)/python -m pytest -m stops -s tests/test_random_stops.py $(ARGS)

# Needs chromium on PATH.
test-browser: $(TOOLS)
	$(BIN)/python -m pytest -m browser $(ARGS)

test-gpu: $(TOOLS)
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA device')"
	$(BIN)/python -m pytest -m gpu $(ARGS)

bench: $(READY)
	$(MOE) bench $(ARGS)

bench-gpu: test-gpu
	$(MOE) bench
	$(MOE) bench --model.backend=triton --parts layer step

# Installs nothing. It runs in PYTHON if that is given, or else in .venv if there is one.
# All parts take at most 25 minutes, and one at most ten: make gpu-report PART=bench
gpu-report:
	@$(firstword $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)) $(PYTHON)) benchmarks/gpu_report.py $(if $(PART),--parts $(PART)) $(ARGS)

bench-data: $(READY)
	$(BIN)/python benchmarks/data.py speed subwords memory loader mask

# Our speedrun against a tuned Mixtral under transformers' Trainer: make contest ARGS=--data.source=my.txt
contest: $(TOOLS)
	$(BIN)/python -m benchmarks.contest $(ARGS)

compare: $(READY)
	@$(MOE) compare --config dense_vs_moe $(ARGS)

# A ladder that climbs to a tenth of the budget, its forecast, and the plans trained to check it.
forecast: $(READY)
	@$(MOE) forecast --config quickstart --budget 2.5e12 --verify $(ARGS)

# Any study in experiments/: make experiment NAME=balancers
experiment: $(READY)
	@$(MOE) compare --config $(or $(NAME),dense_vs_moe) $(ARGS)

# Writes docs/reference/settings.md and verbs.md from the verbs' --help, and stores that help in the package.
docs: $(READY)
	$(BIN)/python scripts/write_reference.py

# Each target but test-gpu makes the virtual environments that it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# Tests start hundreds of processes, which must not each compile every module again.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = -m pytest -q -n 2 --dist worksteal $(ARGS)
ELSEWHERE = not peers and not metaworld and not lerobot and not oldest
# These use every library of the base install, and the Hub's client. They need no torch.
OLDEST_TESTS = tests/project/test_oldest.py tests/project/test_reverb.py tests/formats/hub
# Only these files are loaded, since others import libraries that their environments may lack.
ROBOT_TESTS = $(shell grep -rlE --include='test_*.py' 'mark.(metaworld|lerobot)' tests)
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'GPU]|TORCH_DEVICES|mark.cuda' tests)

# The tests on other people's policies and datasets run wherever these folders exist.
export ROLLPACK_PUBLIC_POLICIES ?= $(realpath ../shared/policies/public)
export ROLLPACK_PUBLIC_DATASETS ?= $(realpath ../shared/datasets)

.PHONY: demo docs test test-slow test-sample-factory test-peers test-robots test-oldest test-gpu lint benchmark system-packages

demo: .venv/.base
	.venv/bin/rollpack collect demo:pong -o datasets/pong --episodes 8
	.venv/bin/rollpack collect demo:hopper -o datasets/hopper --episodes 200

test: .venv/.dev system-packages
	.venv/bin/python $(PYTEST) -m "not slow and not sample_factory and $(ELSEWHERE)"

test-slow: .venv/.dev system-packages
	.venv/bin/python $(PYTEST) -m "slow and not sample_factory and $(ELSEWHERE)"

test-sample-factory: .venv-sf/.dev-sample-factory system-packages
	.venv-sf/bin/python $(PYTEST) -m "not slow and not current and $(ELSEWHERE)" \
		--ignore tests/jobs --ignore tests/run --ignore tests/formats --ignore tests/report

# robomimic's loader needs none of its further dependencies, some of which would have to be compiled.
test-peers: .venv-peers/.dev-peers
	.venv-peers/bin/pip install -q --no-compile --no-deps robomimic==0.3.0
	.venv-peers/bin/python $(PYTEST) -m peers tests/formats tests/jobs/test_varied_datasets.py

test-robots: .venv-robots/.dev-robots system-packages
	.venv-robots/bin/python $(PYTEST) -m "metaworld or lerobot" $(ROBOT_TESTS)

test-oldest: .venv-oldest/.dev-oldest system-packages
	.venv-oldest/bin/python $(PYTEST) -m "not slow and not peers" $(OLDEST_TESTS)

# GPU machines often have no network. So this one installs nothing, and runs in the environment of $(PYTHON).
test-gpu: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
test-gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	$(PYTHON) -m pytest -q $(ARGS) -m cuda $(GPU_TESTS)
	$(PYTHON) scripts/benchmark/gpu.py

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo --no-cache

# Every page is read afresh, since Sphinx would not notice a change in a help text or a recipe key.
docs: .venv/.dev
	.venv/bin/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

benchmark: .venv/.dev .venv-sf/.dev-sample-factory .venv-peers/.dev-peers .venv-robots/.dev-robots
	.venv/bin/python scripts/benchmark/collect.py
	.venv/bin/python scripts/benchmark/lanes.py
	.venv/bin/python scripts/benchmark/general_path.py
	.venv/bin/python scripts/benchmark/suites.py
	.venv/bin/python scripts/benchmark/round_trip.py
	.venv/bin/python scripts/benchmark/breakdown.py
	.venv/bin/python scripts/benchmark/fast_path.py
	.venv/bin/python scripts/benchmark/networks.py
	.venv/bin/python scripts/benchmark/portable.py
	.venv/bin/python scripts/benchmark/resources.py
	.venv/bin/python scripts/benchmark/thin.py
	.venv/bin/python scripts/benchmark/replay.py
	.venv/bin/python scripts/benchmark/keeping.py
	.venv/bin/python scripts/benchmark/pictures.py hopper
	.venv/bin/python scripts/benchmark/recording.py sac
	.venv-peers/bin/python scripts/benchmark/recording.py minari
	.venv-peers/bin/python scripts/benchmark/sampling.py
	.venv-robots/bin/python scripts/benchmark/pictures.py metaworld metaworld-corner
	.venv-robots/bin/python scripts/benchmark/chunks.py
	.venv-robots/bin/python scripts/benchmark/lerobot_export.py

system-packages:
	@scripts/system_packages.sh

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e .
	touch $@

# The stamp is named after the extra. torch goes first, so that no other package chooses its version.
# Compiling every module of these large libraries would take longer than installing them.
# The pip that comes with Python 3.11 is much slower than a current one.
.venv/.dev .venv-sf/.dev-sample-factory .venv-peers/.dev-peers: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade pip
	$(@D)/bin/pip install -q --no-compile '$(TORCH)'
	$(@D)/bin/pip install -q --no-compile -e '.[$(patsubst .%,%,$(@F))]'
	touch $@

# LeRobot needs Python 3.12, and conda-forge has that, with builds of torch and of its video decoder that fit together.
.venv-robots/.dev-robots: pyproject.toml
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge python=3.12 pip \
		'pytorch=*=cpu*' 'torchvision=*=cpu*' 'torchcodec=*=cpu*'
	$(@D)/bin/pip install -q --no-compile -e '.[dev-robots]'
	touch $@

# Every dependency is as old as pyproject.toml allows, which also suits Reverb.
.venv-oldest/.dev-oldest: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --upgrade pip
	$(PYTHON) scripts/oldest_versions.py > $(@D)/constraints.txt
	$(@D)/bin/pip install -q --no-compile -c $(@D)/constraints.txt -e '.[dev-oldest]'
	touch $@

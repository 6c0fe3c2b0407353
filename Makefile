PYTHON ?= python3
BIN := .venv/bin
PIP := install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-all lint package-check bench soak gpu-plan gpu-check

install: .venv/all.stamp

# The demo alone needs less, and so starts sooner.
.venv/demo.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip $(PIP) --editable ".[demo,tensorboard]"
	touch $@

# Where torchaudio's compiled part does not load, it is removed, or transformers would fail with it.
.venv/all.stamp: .venv/demo.stamp
	$(BIN)/pip $(PIP) --editable ".[demo,tensorboard,pretrained,stoi,examples,dev,toolkits]"
	$(BIN)/python -c "import torchaudio" 2>/dev/null || rm -f .venv/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

demo: .venv/demo.stamp
	$(BIN)/halfstep demo

test: install
	$(PYTEST) -m "not slow and not corpora and not gpu"

# Exports are tested in the earlier major version too. It is on the path of those tests only.
.venv/transformers-4/stamp: .venv/all.stamp
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) "transformers==4.57.*" \
		"tokenizers==0.22.*" "huggingface_hub==0.36.*" requests urllib3 charset-normalizer
	touch $@

# Piper is under the GPL, so it is no dependency. Tests run it as a program, from this folder.
.venv/piper/stamp: .venv/all.stamp
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) "piper-tts==1.8.*" pathvalidate
	touch $@

test-all: install .venv/transformers-4/stamp .venv/piper/stamp
	$(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Makes environments of its own, outside the checkout.
package-check:
	$(PYTHON) scripts/package_check.py $(ARGS)

# PyPI's torchaudio is built against CUDA. Its models are plain Python, and import without that part.
.venv-peers/stamp: constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip $(PIP) torch torchaudio speechbrain ctc-segmentation
	rm -f .venv-peers/lib/python*/site-packages/torchaudio/lib/*.so
	touch $@

# torchaudio's RNN-T loss is compiled, and loads only beside PyTorch's CUDA build. That takes 5 GB,
# so it is installed only if that benchmark will run.
.venv-torchaudio/stamp:
	$(PYTHON) -m venv .venv-torchaudio
	.venv-torchaudio/bin/pip install --quiet torch==2.14.1 torchaudio==2.11.1 numpy
	touch $@

BENCHMARKS := $(if $(filter --only%,$(ARGS)),$(ARGS),transducer_loss)

bench: install .venv-peers/stamp $(if $(findstring transducer_loss,$(BENCHMARKS)),.venv-torchaudio/stamp)
	PYTHONPATH=scripts $(BIN)/python benchmarks/bench.py $(ARGS)

soak: .venv/demo.stamp
	$(BIN)/python scripts/soak.py $(ARGS)

# Counts what each recipe's step asks of a GPU. It needs none, but a C++ compiler. Its standard
# output is one JSON line for each recipe, and nothing else.
gpu-plan:
	@$(MAKE) --no-print-directory --silent install >&2
	@PYTHONPATH=scripts $(BIN)/python benchmarks/gpu_plan.py $(ARGS)

# Runs the tests with the marker `gpu`, and the timed checks. It installs nothing: it runs on the
# Python that has a CUDA build of torch, which needs pytest for the tests.
gpu-check:
	@for python in $(BIN)/python $(PYTHON); do \
		if $$python -c "import torch; assert torch.cuda.is_available()" 2>/dev/null; then \
			PYTHONPATH="src:scripts$${PYTHONPATH:+:$$PYTHONPATH}" exec $$python benchmarks/gpu_check.py $(ARGS); \
		fi; \
	done; \
	echo "Nothing was checked: no Python here sees a GPU. Name one that does, with PYTHON=..."; exit 1

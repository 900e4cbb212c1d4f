# Each target makes .venv if need be, and forwards the variables given. Defaults live in recipes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

# A variable counts only on make's command line: ROOT or NAME in the environment mean other things.
# Its value reaches the command as one word, whatever it holds. SET alone splits at spaces.
given = $(if $(filter command line,$(origin $1)),$(value $1))
quote = '$(subst ','\'',$1)'
option = $(if $(call given,$1),--$2 $(call quote,$(call given,$1)))
unexport DATASET RECIPE SPLIT ROOT WEIGHTS SEED NAME SET RUN DEVICE TABLE SPLITS SEEDS FORMAT

REQUEST = $(strip $(call option,DATASET,dataset) $(call option,RECIPE,recipe) \
	$(call option,SPLIT,split) $(call option,SEED,seed) $(call option,NAME,name) \
	$(foreach setting,$(call given,SET),--set $(call quote,$(setting))) \
	$(if $(filter-out 0,$(call given,FORCE)),--force)) \
	$(call option,ROOT,root) $(call option,WEIGHTS,weights)
WHICH = $(call option,RUN,run-name)
WHERE = $(call option,DEVICE,device)
PIPELINE = $(BIN)/pipeline $(WHERE)
TORCHRUN = $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(NPROC) \
	-m pipeline $(WHERE)
TOGETHER = $(if $(filter-out 1,$(call given,NPROC)),$(TORCHRUN),$(PIPELINE))

.PHONY: help install demo test lint docs bench all finetune pretrain extract-features svm fuse evaluate report reproduce
.NOTPARALLEL:

help:
	@echo "make demo | test | install | lint | docs | bench"
	@echo "make finetune DATASET=sun397 [RECIPE= SPLIT= ROOT= WEIGHTS= SET= SEED= NAME= FORCE=1 NPROC=]"
	@echo "make extract-features | svm | fuse | evaluate | report [RUN=]"
	@echo "make all DATASET=... | pretrain"
	@echo "make reproduce TABLE=gms2f [DATASET= RECIPE= ROOT= WEIGHTS= SET= SPLITS= SEEDS= FORMAT= DRY_RUN=1 NPROC=]"
	@echo "Each step takes DEVICE=cpu, cuda, cuda:N or mps."

$(READY): setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

install: $(READY)
	@echo "To put pipeline on your PATH: source $(BIN)/activate"

demo: $(READY)
	$(PIPELINE) run --dataset sample --recipe gms2f-resnet18

test: $(READY)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/python docs/generate_commands.py

bench: $(READY)
	$(BIN)/python -m benchmarks $(call given,ARGS)

all: $(READY)
	$(TOGETHER) run $(REQUEST)

finetune pretrain: $(READY)
	$(TOGETHER) $@ $(REQUEST)

reproduce: $(READY)
	$(TOGETHER) $@ $(if $(call given,TABLE),$(call quote,$(call given,TABLE))) $(REQUEST) \
		$(call option,SPLITS,splits) $(call option,SEEDS,seeds) $(call option,FORMAT,format) \
		$(if $(filter-out 0,$(call given,DRY_RUN)),--dry-run)

extract-features: $(READY)
	$(TOGETHER) $@ $(WHICH)

svm fuse evaluate report: $(READY)
	$(PIPELINE) $@ $(WHICH)

.PHONY: soak

KILLS ?= 200
SEED ?= 1

soak: $(READY)
	$(BIN)/python -m tests.soak.kills --kills $(KILLS) --seed $(SEED)

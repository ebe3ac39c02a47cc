.PHONY: bench

PEERS := .cache/bench

$(PEERS)/%/.ready: tests/benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# `make bench PARTS="steps bill"` runs some of the parts.
bench: $(READY) $(PEERS)/agno/.ready $(PEERS)/pydantic-ai/.ready
	@$(BIN)/python -m tests.benchmarks $(PARTS)

.PHONY: bench

PEERS := .cache/bench

$(PEERS)/%/.ready: tests/benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

# The last release, which the working day is compared with.
$(PEERS)/released/fleetd:
	mkdir -p $(@D)
	git archive afac2c6 fleetd | tar --extract --directory $(@D)

# `make bench PARTS="steps bill"` runs some of the parts.
bench: $(READY) $(PEERS)/claude-code/.ready $(PEERS)/agno/.ready $(PEERS)/pydantic-ai/.ready $(PEERS)/released/fleetd
	@$(BIN)/python -m tests.benchmarks $(PARTS)

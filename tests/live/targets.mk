.PHONY: live

live: $(READY)
	@$(BIN)/python -m tests.live.check

.PHONY: docs

docs: $(READY)
	$(BIN)/python -m tests.docs.protocol_page

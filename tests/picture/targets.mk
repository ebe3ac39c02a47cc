.PHONY: picture

# The README's picture of the live tree, taken from a run of the demo on this repository.
picture: $(READY)
	$(BIN)/python -m tests.picture.draw docs/live-tree.svg

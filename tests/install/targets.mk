.PHONY: install-test

# As root, with access to a package index. The git URL installs the last commit, and the wheel the working tree.
install-test: $(READY)
	$(BIN)/python -m tests.install

.PHONY: systemd-test

# As root. It runs a systemd user manager and a journald of its own, in namespaces of their own.
systemd-test: $(READY)
	$(BIN)/python -m tests.systemd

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

# The large tree, from Debian's or Ubuntu's linux-source package, unless LINUX_SOURCE names a copy.
export LINUX_SOURCE ?= $(abspath $(PEERS))/linux

$(abspath $(PEERS))/linux:
	rm -rf $@.part && mkdir -p $@.part/tree
	cd $@.part && apt-get download $$(apt-cache depends linux-source | awk '/Depends: linux-source-/ {print $$2}')
	cd $@.part && dpkg-deb --extract *.deb package
	tar --extract --strip-components=1 --directory $@.part/tree \
		--file $$(find $@.part/package -type f -name 'linux-source-*.tar.*')
	@# Debian's packaging adds lines that make git ignore the whole tree.
	sed -i '/^# Debian packaging/,$$d' $@.part/tree/.gitignore
	cd $@.part/tree && git init -q && git add -Af && \
		git -c gc.auto=0 -c user.name=Bench -c user.email=bench@example.com commit -qm Linux
	mv $@.part/tree $@ && rm -rf $@.part

# `make bench PARTS="steps bill"` runs some of the parts.
bench: $(if $(filter search snapshots,$(or $(PARTS),search)),$(LINUX_SOURCE))
bench: $(READY) $(PEERS)/claude-code/.ready $(PEERS)/agno/.ready $(PEERS)/pydantic-ai/.ready $(PEERS)/released/fleetd
	@$(BIN)/python -m tests.benchmarks $(PARTS)

PROJECTS := .cache/projects
REAL ?= tests/projects/real_*.py

.PHONY: projects

# A scripted agent mends a planted bug in a real Python project and a real Node project, and calls a real MCP server.
# Other files there try more real programs. For root, all of it runs as an ordinary user.
ifeq ($(shell id -u),0)
projects:
	tests/projects/as_user.sh projects 'REAL=$(REAL)'
else
projects: $(READY) $(PROJECTS)/.fetched
	PROJECTS="$(abspath $(PROJECTS))" $(BIN)/pytest $(REAL)
endif

$(PROJECTS)/.fetched: tests/projects/targets.mk
	rm -rf $(PROJECTS)
	$(PYTHON) -m venv $(PROJECTS)/venv
	$(PROJECTS)/venv/bin/python -m pip install --quiet pytest mcp-server-time uv 'psycopg[binary]'
	$(PROJECTS)/venv/bin/python -m pip download --quiet --no-deps --no-binary six --dest $(PROJECTS) six==1.17.0
	cd $(PROJECTS) && npm pack --silent minimist@1.2.8 && npm install --silent --prefix node tape@5
	cd $(PROJECTS) && npm install --silent --prefix vite vite@5
	$(PROJECTS)/venv/bin/python -m pip download --quiet --no-deps --no-binary itsdangerous --dest $(PROJECTS) itsdangerous==2.2.0
	npm install --silent --global --prefix $(abspath $(PROJECTS))/pnpm pnpm@10
	$(PROJECTS)/venv/bin/python -m pip download --quiet --no-deps --dest $(PROJECTS) nbdime==4.0.2
	cd $(PROJECTS) && npm pack --silent pdf-parse@1.1.1
	cd $(PROJECTS) && npm install --silent --prefix mcp @modelcontextprotocol/server-everything@2026.8.31
	cd $(PROJECTS) && npm pack --silent @claude-flow/cli@3.42.5 cc-sdd@3.0.2
	@touch $@

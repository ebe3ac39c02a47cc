"""`fleetctl mcp`: a guest's view as MCP tools."""

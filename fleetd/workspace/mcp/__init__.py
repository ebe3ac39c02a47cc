"""The client side of MCP: starting the owner's servers, and calling their tools."""

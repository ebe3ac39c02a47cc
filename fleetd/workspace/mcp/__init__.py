"""The client side of MCP: finding servers, starting or reaching them, and calling their tools."""

"""Other protocols, served on stdin and stdout: ACP for editors, and MCP for other agents."""

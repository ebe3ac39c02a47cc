"""JSON-RPC 2.0 on Unix sockets. The socket that a client came in on says who it is."""

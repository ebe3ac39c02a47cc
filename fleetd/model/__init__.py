"""The Messages API: conversations, the transport, what to retry, and prices."""

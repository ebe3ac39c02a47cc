"""The Messages API: conversations, providers, responses, what to retry, and prices."""

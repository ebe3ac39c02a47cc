"""Text on a terminal: reading arguments and input, and making output safe, laid out and worded."""

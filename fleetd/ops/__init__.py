"""Every operation, declared once: its name, its gate, its params and its handler. `table` lists them."""

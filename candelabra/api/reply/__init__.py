"""How a model writes a reply: its format, the parser and the grammar of that, and the sampling options."""

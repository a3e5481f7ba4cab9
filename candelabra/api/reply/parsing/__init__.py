"""What parsers of replies build on: a reader of text that is still arriving, and the pieces it yields."""

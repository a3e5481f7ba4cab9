"""Run the server, or one rank of it, for a test or a benchmark."""

"""Measurements and slow checks. Each is a command: `scripts/python -m benchmarks.FOLDER.NAME --help`."""

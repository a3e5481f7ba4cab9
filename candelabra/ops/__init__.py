"""The kernel interface and its backends."""

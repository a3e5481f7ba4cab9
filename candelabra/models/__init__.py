"""Architectures, sharded layers and checkpoint readers."""

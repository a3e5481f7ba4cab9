"""Readers from each checkpoint format into `Stored`. The tensors decide a matrix's format, not the config."""

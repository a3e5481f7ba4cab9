"""What a config says of a model, as plain values: no weights are here, and no backend."""

"""One rank: load a shard of the model, run steps, sample."""

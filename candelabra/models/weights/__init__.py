"""From a checkpoint's tensors to one rank's shard of each matrix."""

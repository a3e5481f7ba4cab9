"""One rank's shard of each part of a layer, loaded by the specs that a family gives."""

"""The parts that families build their layers from."""

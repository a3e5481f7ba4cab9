"""How close replies are to those of other implementations, and of earlier versions."""

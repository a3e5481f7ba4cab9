"""How close replies are to those of other implementations."""

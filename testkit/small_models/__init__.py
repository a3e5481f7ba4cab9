"""Small checkpoints, and the oracles for them."""

"""Guess tokens ahead, for the next step to verify."""

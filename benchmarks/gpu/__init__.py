"""Counts from the emulator, and checks and timings on a real card."""

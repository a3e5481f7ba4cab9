"""The commands, and flags into settings."""

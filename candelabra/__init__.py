"""Candelabra: an LLM inference server. Its public surface is the command line and the HTTP routes."""

__version__ = "0.1.0"

"""Candelabra: an LLM inference server. Its public surface is the command line and the HTTP routes."""

"""Reasoning in a form that clients take for opaque, and send back. Nothing in it is secret."""

import base64

SEAL = "candelabra:"


def seal(reasoning: str) -> str:
    return SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str) -> str:
    """Nothing, for reasoning that another server sealed."""
    try:
        return base64.b64decode(sealed[len(SEAL) :]).decode() if sealed.startswith(SEAL) else ""
    except ValueError:
        return ""

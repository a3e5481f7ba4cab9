"""Messages, the command channel and the collectives."""

"""What the dialects share. Above all request fields, as clients carry one dialect's names over to another."""

"""The request fields that every dialect reads. Clients carry one dialect's names over to another."""

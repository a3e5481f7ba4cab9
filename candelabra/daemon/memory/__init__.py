"""Plan what a rank will hold, before any weight is read."""

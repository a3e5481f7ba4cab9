"""Let the card choose among the kernels' optional paths, by trying them at its first start."""

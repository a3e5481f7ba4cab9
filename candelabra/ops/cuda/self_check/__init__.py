"""Hold the kernels that a model will launch to the reference, on the card that will run them."""

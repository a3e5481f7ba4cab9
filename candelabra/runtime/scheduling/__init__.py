"""What each step does, and which cached prefixes it can use. No sockets, clocks or tensors."""

"""Start the ranks, watch them, and end them."""

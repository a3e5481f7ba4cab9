"""What differs between a rank on a CPU and one on a card."""

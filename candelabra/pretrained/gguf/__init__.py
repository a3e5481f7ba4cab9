"""What a GGUF file's name and header say of its model."""

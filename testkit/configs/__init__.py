"""The small files of the real Qwen checkpoints, written from their sizes, and a chat template like theirs."""

"""The flags of vLLM and candle-vllm, so that their command lines work with the name changed."""

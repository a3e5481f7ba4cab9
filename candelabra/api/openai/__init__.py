"""OpenAI's chat and completions dialect, with the extensions that vLLM made common."""

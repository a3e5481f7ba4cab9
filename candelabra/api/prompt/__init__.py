"""From a conversation to tokens: the chat template, the tokenizer and images."""

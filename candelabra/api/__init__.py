"""The HTTP surface: dialects, chat template, text output and the chat page."""

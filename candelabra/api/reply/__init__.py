"""From tokens to events: text, reasoning, tool calls and stops."""

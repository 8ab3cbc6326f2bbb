"""From a choice's tokens to its reasoning, text and tool calls, as they are generated."""

"""OpenAI's chat and plain completions, and the tokenizer routes that take the same messages."""

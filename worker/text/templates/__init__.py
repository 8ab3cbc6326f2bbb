"""From a chat to a prompt: learns what a template can take, and fits each chat to it."""

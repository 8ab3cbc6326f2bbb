"""Images, from their bytes to the embeddings that stand in a prompt."""

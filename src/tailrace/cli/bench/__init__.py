"""`tailrace bench`: the same load for any OpenAI-compatible servers, in turns."""

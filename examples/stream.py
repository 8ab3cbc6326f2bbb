"""Prints an answer as it is written, through a stream that outlives its connection."""

import argparse
import os
import time

from tailrace import Client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="In two sentences, how does a watermill work?")
parser.add_argument("--url", default=os.environ.get("TAILRACE_URL", "http://127.0.0.1:8000"))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
options = parser.parse_args()

request = {
    "model": options.model,
    "messages": [{"role": "user", "content": options.question}],
    "max_tokens": 60,
    "stream_options": {"include_usage": True},
}
start = time.monotonic()
# Given a list of gateways, the client continues on the next when one is lost.
with Client(options.url).stream("/v1/chat/completions", request) as chunks:
    for chunk in chunks:
        for choice in chunk["choices"]:
            print(choice["delta"].get("content") or "", end="", flush=True)
        if usage := chunk.get("usage"):
            print(f"\n\n{usage['completion_tokens']} tokens in {time.monotonic() - start:.1f} s")

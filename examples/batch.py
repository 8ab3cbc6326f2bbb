"""Hands a batch straight to Redis, leaves, and comes back for the results."""

import argparse
import uuid
from pathlib import Path

from tailrace import BatchClient, TailraceError

# Where `tailrace serve` has its own Redis, unless it was given --data-dir or --redis-url.
PRIVATE_REDIS = f"unix://{Path.home()}/.local/share/tailrace/redis.sock"
COUNTRIES = ["France", "Japan", "Italy", "Egypt"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--redis-url", default=PRIVATE_REDIS)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
options = parser.parse_args()

name = f"capitals-{uuid.uuid4().hex[:8]}"
lines = (
    {
        "custom_id": country,
        "url": "/v1/completions",
        "body": {
            "model": options.model,
            "prompt": f"The capital of {country} is",
            "stop": [".", ","],
            "temperature": 0,
            "max_tokens": 10,
        },
    }
    for country in COUNTRIES
)

try:
    with BatchClient(options.redis_url, patience=5) as client:
        count = client.submit(name, lines)
except TailraceError as error:
    raise SystemExit(f"{error}\nStart `make run`, or pass --redis-url.") from None
print(f"Redis holds the {count} lines of {name}. They no longer need this program.")

# Any program can do this part, days later: it takes only the batch's name.
with BatchClient(options.redis_url) as client:
    for result in client.results(name, count, delete=True):
        if result.ok:
            answer = result.response["body"]["choices"][0]["text"].strip()
        else:
            answer = f"failed: {(result.error or result.response['body']['error'])['message']}"
        print(f"{result.custom_id}: {answer}")

"""What the gateway and the queue add to the first token of an idle server.

    python -m benchmarks.first_token --model MODEL

A prompt of one token costs the engine one decode step, so the rest of the wait is overhead.
"""

from __future__ import annotations

import argparse
import http.client
import json
import statistics
import time


def arrivals(address: str, model: str) -> list[float]:
    request = {"model": model, "prompt": "The", "max_tokens": 8, "temperature": 0, "stream": True}
    started = time.perf_counter()
    connection = http.client.HTTPConnection(address)
    connection.request("POST", "/v1/completions", json.dumps(request))
    lines = (line for line in connection.getresponse() if b'"finish_reason":null' in line)
    return [1000 * (time.perf_counter() - started) for _ in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="127.0.0.1:8000")
    parser.add_argument("--model", required=True)
    options = parser.parse_args()
    runs = []
    for _ in range(30):
        time.sleep(0.2)
        runs.append(arrivals(options.address, options.model))
    first = statistics.median(run[0] for run in runs)
    # Tokens between the first and the last may share a commit.
    step = statistics.median((run[-1] - run[0]) / (len(run) - 1) for run in runs)
    print(f"first token {first:.1f} ms, decode step {step:.1f} ms, overhead {first - step:.1f} ms")


if __name__ == "__main__":
    main()

"""Holds the tokens that a server chooses to transformers' logits on the same weights.

The requests are plain and greedy, and end at different times, so they take the usual path of a
busy server. Logits that all but tie may fall either way, which the tolerance allows for.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from tailrace.cli.bench.workloads import words
from tests.support.card.runner import complete


def main(url, folder, device, tolerance):
    sizes = [(3, 6), (20, 4)] if device == "cpu" else [(3**n, 96 - 8 * n) for n in range(8)]
    # A prompt that repeats itself gives drafts, and the last finds the one before in the cache.
    requests = [(words(-(-length // 2), length) * 2, tokens) for length, tokens in sizes]
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = list(threads.map(lambda request: complete(url, *request, 120), requests))
    requests.append((requests[-1][0] + words(5, "more"), sizes[-1][1]))
    replies.append(complete(url, *requests[-1], 120))

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    shortfalls = []
    for (text, tokens), reply in zip(requests, replies, strict=True):
        prompt, answer = (tokenizer.encode(x).ids for x in (text, reply["choices"][0]["text"]))
        assert len(answer) == tokens, reply
        with torch.no_grad():
            inputs = torch.tensor([prompt + answer[:-1]], device=device)
            logits = model(inputs, logits_to_keep=tokens).logits[0].cpu()
        shortfalls.append(shortfall := logits.amax(1) - logits[range(tokens), answer])
        print(
            f"After {len(prompt)} tokens, {int((shortfall == 0).sum())} of {tokens} are "
            f"transformers' best, and the worst is {shortfall.max():.3f} below it"
        )
    worst = torch.cat(shortfalls).max()
    print(f"Worst: {worst:.3f} below the best logit, where {tolerance} is allowed.")
    return int(not worst <= float(tolerance))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

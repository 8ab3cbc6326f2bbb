"""Fingerprints name a worker's pool. If one changes, the jobs that are running lose their pool."""

import pytest

from tailrace.worker.text.dialects.table import DIALECTS
from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer

TOKENIZER = "13268e8a89adc94af585dad8defeb19c8a101341dc85a59ac08d9b3bcaea1a4d"
# Of SmolLM2's template, read in each dialect.
TEMPLATES = {
    "harmony": "577637a2e29e581b040c9a6b9e5eb47568bac5e8a471b18be418c3329ad06219",
    "gemma4": "3722131f68b919b3aae7c7ac3c1548ea08a83d6969094e36b06249fd5fae9afd",
    "deepseek-v4.1": "55babc4ede84766a1ed520bc512c9ef58cd465a63003447e397afbdd0b93e9dd",
    "deepseek-v4": "fc7bddca4178a23475a2e4c9952b0055c4c01acb42ee0428a396dad5e6712081",
    "deepseek-v3": "2f1f555e90c046b80763a572d6b24dec853716ad80b393786c7acea5d044a3a3",
    "deepseek-v3.1": "f5e54e1031b1c34f726ff12f85f514214dba27de81d40abc934274378c947619",
    "zaya": "7fcde3845bb03d5b85a9405121b13527127a0233ff6d68c95d9a0ebac42ec281",
    "qwen-xml": "3c64f660ba9d22749b76fc3d976b7a282dd1b98b6c74d16e175a5f3e6e811dea",
    "glm-4.5": "17ed6ac7cf65990bf6f416779ff74b04a8d1f3072006aca42f8931f353dd976d",
    "glm": "a6ce943292ccb4939ecaa5157510ecdf7f564742aea79c0b499b05defd42a943",
    "mistral-call-id": "a3a98f3827bee4a1cd38f73e0b3089b5adb0c7af6d1da17549aee9e89c534a83",
    "mistral": "414093836410030c6620551e836a2141a3120e7f3f39a6df5a7ee3acfcc62a87",
    "mistral-list": "9c5ddd989ad97bd04f728b54caa2b3aba494343319a19fe04a8a59c6ee35fa04",
    "smollm2": "1c99f4319ecf5fd518d6620bb52e15d3bfafc36a03e9c2ae16af53f0e03553be",
    "hermes": "2462a3f609a1dfe30fea6ea92cd97a312821b4f85174004d249114f4bd958e1f",
    "llama3": "9c35f775a86d97438bef1593cb53245d352d037b572aedf839feb1b716d84182",
    "lfm2": "1cae0821eee5774357a6b5ef2f09b73bccfbfeeb9631666bf7df17367a47e0ee",
    "olmo3": "f826e7c9f193e3b30ff7a55d7a786c33add324f7107f260b091f546ad48d8f32",
    "muse": "97c461f7e915ec31f08ef9efb836d8e4db4dbcb2ab0bfcf49b097f6db127cd3d",
    "inkling": "4a9e56f0e8c5e72c5fd6deea4d526825e5c750c59cf11fc009ae0669ac81b1e2",
    "deepseek-v3.2": "8eb4a0217df248ae96b2bacf20fd33705318b347657dce2b0a5eb11c10a83bd5",
    "kimi-k2": "ddf453d9d511e6a12498d5b4b94a9a54d1d763a73b2d5a7c4c05b80404170c03",
    "minimax-m2": "96e4c7c3968b7e08cd405cdd1d035b40738d4b9a88ebd5453b6c8fe657d55114",
    "nemotron": "c0ae9e42686ed833a614ba584dbff613363354deb7b66f639b3d42e5fd9a47de",
    "mimo": "6d0e3650de29ee6b5645b17d36453d89cbdc7d3362542afd87bf683c990b83eb",
}


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


def test_smollm2_keeps_its_fingerprints(smol, tokenizer):
    assert tokenizer.fingerprint == TOKENIZER
    assert ChatTemplate.load(smol, tokenizer).fingerprint == TEMPLATES["smollm2"]


@pytest.mark.parametrize("dialect", sorted({*DIALECTS, *TEMPLATES}))
def test_dialect_keeps_its_fingerprint(smol, tokenizer, dialect):
    assert ChatTemplate.load(smol, tokenizer, dialect=dialect).fingerprint == TEMPLATES[dialect]

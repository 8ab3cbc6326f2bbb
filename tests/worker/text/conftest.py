import pytest

from tailrace.worker.text.templates.template import ChatTemplate
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tests.support.tokenizers import LAYOUTS, sentencepiece


@pytest.fixture(scope="package", params=["byte-level", *LAYOUTS])
def folder(request, smol, tmp_path_factory):
    if request.param == "byte-level":
        return smol
    return sentencepiece(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="package")
def tokenizer(folder):
    return Tokenizer.load(folder)


@pytest.fixture(scope="package")
def template(folder, tokenizer):
    return ChatTemplate.load(folder, tokenizer)


@pytest.fixture(scope="package")
def oracle(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="package")
def small(tmp_path_factory):
    """One SentencePiece tokenizer, for tests in which the kind does not matter."""
    return Tokenizer.load(sentencepiece(tmp_path_factory.mktemp("small")))

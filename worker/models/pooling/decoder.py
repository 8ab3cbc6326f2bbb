"""A language model without its head, for pooling that needs the state of every token."""

from collections.abc import Sequence

from torch import Tensor

from tailrace.kernels.interface.backend import Backend, ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.errors import SetupError
from tailrace.worker.models.interface import Capacity, LanguageModel
from tailrace.worker.models.pooling.interface import Chunk, Progress
from tailrace.worker.utils.devices import gib


class Decoder:
    """The causal `Body`. Its cache holds one pass, or all the chunks of one long input."""

    is_causal = True

    def __init__(self, model: LanguageModel, backend: Backend, tokens: int) -> None:
        """`tokens` is the most in a pass, or in an input."""
        footprint = model.footprint
        self._page_size = backend.page_size
        self.max_chunks = 16 if footprint.slot else 128  # A slot takes tens of megabytes.
        pages = self._pages(tokens) + self.max_chunks
        size = pages * (footprint.page + footprint.window_page) + self.max_chunks * footprint.slot
        if size > (free := model.spare_memory()):
            raise SetupError(
                f"The KV cache needs {gib(size)}, but {backend.device} has only {gib(free)} free; "
                "lower --max-model-len"
            )
        self._execute = model.executor(Capacity(pages, pages, self.max_chunks), self.max_chunks)

    def __call__(self, chunks: Sequence[Chunk], progress: Progress) -> Tensor:
        step, first = ForwardBatch([], [], []), 0
        for slot, (encoded, positions) in enumerate(chunks):
            pages = list(range(first, first + self._pages(positions.stop)))
            first += len(pages)
            source = slot if positions.start else NOWHERE
            step.tokens += encoded.tokens[positions.start : positions.stop]
            step.spans.append(
                SequenceMetadata(positions.start, len(positions), pages, pages, source, slot)
            )
        step.rows += range(len(step.tokens))
        hidden = self._execute(step)
        progress()
        return hidden

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

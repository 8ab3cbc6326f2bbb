"""What rank 0 tells a follower. Both run the same code, so messages have no version.

They go over a connection of their own, not through `torch.distributed`, so that waiting for one
takes no CPU, has no time limit, and ends if the other side dies. Each is answered with a number,
but a step only if it raises: rank 0 must be free to run ahead of the devices. A transfer is
answered whenever it ends, with its outcome, and a fence never.
"""

import safetensors.torch
from msgspec import Struct, msgpack

from tailrace.kernels.interface.lora import LowRank
from tailrace.kernels.interface.packed import Scheme
from tailrace.worker.distributed.steps import EncodedStep
from tailrace.worker.models.adapters import AdapterWeights
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.layers.lora import LoraLimits
from tailrace.worker.models.offload.interface import Outcome, Transfer


class _Command(Struct, tag=True, array_like=True):
    """A message of rank 0's, which goes under its class's name."""


class OpenCheckpoint(_Command):
    """The first message: open the node's checkpoint, and a back end like rank 0's."""

    dtype: str
    kernels: str
    kv_cache_dtype: str
    backend: str  # The name of rank 0's.


class LoadModel(_Command):
    """The second message: join the process group, and load a share."""

    max_positions: int
    expert_cache: int | None
    quantize: Scheme | None
    adapters: LoraLimits


class LoadAdapter(_Command):
    """A request to put an adapter in a slot. Its tensors follow, as they may outgrow a message."""

    slot: int
    fingerprint: str


class MeasureMemory(_Command):
    """A request for `LanguageModel.spare_memory`."""


class CreateExecutor(_Command):
    """A request to allocate a KV cache, and to keep its executor under a number."""

    executor: int
    capacity: Capacity
    max_spans: int


class DropExecutor(_Command):
    """A request to free an executor, which rank 0 no longer has."""

    executor: int


class RunStep(_Command):
    """A request to run a batch."""

    executor: int
    step: EncodedStep


class MeasureHostMemory(_Command):
    """A request for the free bytes of the follower's machine."""


class CreateTransfers(_Command):
    """A request for `LanguageModel.transfers`. The answer is 1 if the memory cannot be had."""

    executor: int
    host: Capacity
    identity: str | None  # The `DiskCache`'s, if there is one. Each node has its own folder.


class DropTransfers(_Command):
    """A request to free the host's blocks."""


class StartTransfer(_Command):
    """A request to move the follower's share of some blocks."""

    transfer: Transfer


class FenceCopies(_Command):
    """A request for `Transfers.fence`."""


Command = (
    OpenCheckpoint
    | LoadModel
    | LoadAdapter
    | MeasureMemory
    | CreateExecutor
    | DropExecutor
    | RunStep
    | MeasureHostMemory
    | CreateTransfers
    | DropTransfers
    | StartTransfer
    | FenceCopies
)
COMMAND: "msgpack.Decoder[Command]" = msgpack.Decoder(Command)
ANSWER: "msgpack.Decoder[int | list[Outcome]]" = msgpack.Decoder(int | list[Outcome])


def encode_adapter(weights: AdapterWeights) -> bytes:
    tensors = {"head": weights.head}
    for key, (down, up) in weights.modules.items():
        tensors |= {f"down.{key}": down, f"up.{key}": up}
    return safetensors.torch.save({k: x.contiguous() for k, x in tensors.items() if x is not None})


def decode_adapter(fingerprint: str, data: bytes) -> AdapterWeights:
    tensors = safetensors.torch.load(data)
    keys = (name.removeprefix("down.") for name in tensors if name.startswith("down."))
    modules = {key: LowRank(tensors[f"down.{key}"], tensors.get(f"up.{key}")) for key in keys}
    return AdapterWeights(fingerprint, modules, tensors.get("head"))

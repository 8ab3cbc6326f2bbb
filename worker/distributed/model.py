"""A model whose shares lie with a group's ranks. To the engine it is like any other."""

import itertools
import weakref
from collections import deque
from functools import partial

from torch import Tensor

from tailrace.kernels.interface.backend import Backend, Executor, ForwardBatch
from tailrace.kernels.interface.packed import Scheme
from tailrace.worker.distributed import messages, rendezvous
from tailrace.worker.distributed.executor import RankExecutor, RanksDiverged, TrackedRanks
from tailrace.worker.distributed.group import RankGroup
from tailrace.worker.distributed.liveness import cause_of
from tailrace.worker.distributed.placement import Network, Node
from tailrace.worker.distributed.process_group import join
from tailrace.worker.distributed.steps import StepEncoder
from tailrace.worker.distributed.transfers import GroupTransfers
from tailrace.worker.engine.build import Loader
from tailrace.worker.engine.cache.sizing import CacheSizing
from tailrace.worker.engine.recovery import unless_out_of_memory
from tailrace.worker.models.adapters import AdapterWeights
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.digest import strict_fingerprint
from tailrace.worker.models.interface import Capacity, LanguageModel
from tailrace.worker.models.layers.lora import AdapterLayers
from tailrace.worker.models.loader import load_model
from tailrace.worker.models.offload.interface import DiskCache, Transfers
from tailrace.worker.settings import WorkerSettings


def start_ranks(
    group: RankGroup,
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    backend: Backend,
    adapters: AdapterLayers | None = None,
) -> Loader:
    """Returns once the other nodes are there, with what loads the model on every rank."""
    network = Network()
    peers: list[rendezvous.Peer] = []
    if settings.nnodes > 1:
        terms = rendezvous.terms_of(settings, strict_fingerprint(settings, checkpoint))
        network, peers = rendezvous.gather(settings, terms)
    group.lead(node := Node.of(settings, checkpoint, network), peers)
    # A draft model's shapes, which only rank 0 knows, may have ruled out the faster kernels.
    kernels = "reference" if backend.name == "reference" else settings.kernels
    dtype = str(backend.dtype).removeprefix("torch.")
    group.tell(messages.OpenCheckpoint(dtype, kernels, settings.kv_cache_dtype, backend.name))
    ranks = TrackedRanks(0, node.group_size, node.nodes, progress=group.progress)
    layers = adapters or AdapterLayers()

    def load_adapter(slot: int, weights: AdapterWeights) -> None:
        layers.load_share(slot, weights)
        group.tell(messages.LoadAdapter(slot, weights.fingerprint))
        group.send(messages.encode_adapter(weights))
        group.answers()

    layers.load = load_adapter

    def load(
        checkpoint: Checkpoint,
        backend: Backend,
        max_positions: int,
        expert_cache: int | None,
        quantize: Scheme | None,
    ) -> LanguageModel:
        group.answers()
        group.tell(messages.LoadModel(max_positions, expert_cache, quantize, layers.limits))
        try:
            join(ranks, backend.device, group.folder, network)
        except RuntimeError as error:
            group.abandon(f"the ranks cannot connect ({error})")
        share = load_model(
            checkpoint, backend, max_positions, expert_cache, quantize, ranks, layers
        )
        group.answers()
        return DistributedModel(group, share, ranks, backend)

    return load


class DistributedModel:
    """A `LanguageModel` that runs rank 0's share, and has every follower run its own."""

    def __init__(
        self, group: RankGroup, share: LanguageModel, ranks: TrackedRanks, backend: Backend
    ) -> None:
        self.implementation = share.implementation
        self.batched = share.batched
        self.footprint = share.footprint
        self.counters = share.counters
        self._group = group
        self._share = share
        self._ranks = ranks
        self._sharing_memory = ranks.node_size if backend.device.type == "cpu" else 1
        self._backend = backend
        self._numbers = itertools.count()
        self._executors = weakref.WeakKeyDictionary[Executor, tuple[int, RankExecutor]]()
        # An executor may be collected in any thread, and in the middle of another command.
        self._dropped: deque[int] = deque()

    def spare_memory(self) -> int:
        # First, because it collects garbage, and so may drop an executor.
        own = self._share.spare_memory()
        return min(own, *self._ask(messages.MeasureMemory())) // self._sharing_memory

    def executor(self, capacity: Capacity, max_spans: int) -> Executor:
        number = next(self._numbers)
        self._tell(messages.CreateExecutor(number, capacity, max_spans))
        try:
            own = RankExecutor(self._share, self._ranks, self._backend.device, capacity, max_spans)
        except Exception as error:  # The others may be inside a collective, so there is no retry.
            self._group.abandon(cause_of(error))
        self._group.answers()
        execute = partial(self._run, number, own, StepEncoder(self._backend.page_size))
        weakref.finalize(execute, self._dropped.append, number)
        self._executors[execute] = number, own
        return execute

    def transfers(self, executor: Executor, host: Capacity, disk: DiskCache | None) -> Transfers:
        number, share = self._executors[executor]
        self._ask(messages.DropTransfers())
        if self._ranks.nodes > 1:  # Pinning more than a machine has would get a process killed.
            size = CacheSizing(self.footprint, self._backend.page_size).bytes_of(host)
            if size * self._ranks.node_size > min(self._ask(messages.MeasureHostMemory())):
                raise MemoryError("a node has too little memory for the host cache")
        self._tell(messages.CreateTransfers(number, host, None if disk is None else disk.identity))
        own = unless_out_of_memory(partial(share.transfers, host, disk))
        if any(self._group.answers()) or own is None:
            self._ask(messages.DropTransfers())
            raise MemoryError("a rank has too little memory for the host cache")
        return GroupTransfers(own, self._group, self._ranks.size, self._tell)

    def _run(
        self, number: int, own: RankExecutor, encode: StepEncoder, batch: ForwardBatch
    ) -> Tensor:
        self._tell(messages.RunStep(number, encode(batch)))
        try:
            return own(batch)
        except RanksDiverged as error:
            self._group.abandon(str(error))
        except Exception:
            self._group.answers()  # Or a follower could take our next step for a sign of success.
            raise

    def _ask(self, command: messages.Command) -> list[int]:
        self._tell(command)
        return self._group.answers()

    def _tell(self, command: messages.Command) -> None:
        while self._dropped:
            self._group.tell(messages.DropExecutor(self._dropped.popleft()))
            self._group.answers()
        self._group.tell(command)

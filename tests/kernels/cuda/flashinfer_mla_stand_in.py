"""FlashInfer's MLA on a CPU, and its attention to keys and values that are in no pages.

The MLA wrapper is the real one, with all its checks. Only the compiled module beneath it is ours.
"""

import itertools
import types

import torch

from tailrace.kernels.cuda import indexer
from tailrace.kernels.interface.state import SequenceMetadata
from tailrace.kernels.reference.latent import attend_to_entries

SMS = 8


class MlaModule:
    """A plan lies in the wrapper's integer workspace. A launch fixes only its grid."""

    def __init__(self, device, kernels):
        self.device, self.kernels = device, kernels

    def plan(
        self, floats, integers, pinned, token_offsets, page_offsets, contexts, heads, _, causal
    ):
        assert self.device.capturing is None, "plan cannot be captured"
        assert causal
        table = torch.cat(
            [torch.tensor([len(contexts), heads]), token_offsets, page_offsets, contexts]
        )
        integers.view(torch.int32)[: len(table)] = table
        return _cluster_size(token_offsets, heads)

    def run(self, floats, integers, cluster, q, q_rope, latents, ropes, pages, out, lse, *rest):
        _, heads, page_size, scale, *_ = rest
        assert lse is None
        for x in (q, q_rope, latents, ropes, out):
            assert x.stride(-1) == 1
            assert not any(n % 8 for n in (x.storage_offset(), *x.stride()[:-1]))

        def kernel():
            self.device.attention.append(f"{self.kernels} mla")
            table = integers.view(torch.int32)
            count, planned_heads = table[:2].tolist()
            tokens, listed, contexts = table[2 : 4 + 3 * count].split([count + 1, count + 1, count])
            assert (cluster, heads) == (_cluster_size(tokens, heads), planned_heads)
            assert tokens[-1] == len(q)
            for (first, last), page, context in zip(
                itertools.pairwise(tokens.tolist()),
                listed.tolist(),
                contexts.tolist(),
                strict=False,
            ):
                own = pages[page : page - -context // page_size]
                values, turned = (x[own].flatten(0, 1)[:context, None] for x in (latents, ropes))
                queries = torch.cat([q[first:last], q_rope[first:last]], dim=2)
                out[first:last] = _causal(queries, torch.cat([values, turned], 2), values, scale)

        self.device.launch(kernel)


def _cluster_size(token_offsets, heads):
    return 1 + (int(token_offsets[-1]) * heads // (len(token_offsets) - 1) > 64)


class Ragged:
    def __init__(self, device, real, bind, *args, **kwargs):
        known = "float_workspace_buffer kv_layout backend"
        options = bind(real.__init__, (self, *args), kwargs, known)
        assert options.kv_layout == "NHD"
        assert options.backend == "fa2" or (options.backend, device.capability) == ("fa3", (9, 0))
        self.device, self.real, self.bind, self.kernels = device, real, bind, options.backend

    def plan(self, *args, **kwargs):
        known = """qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk head_dim_vo causal
            sm_scale q_data_type"""
        self.planned = call = self.bind(self.real.plan, (self, *args), kwargs, known)
        assert self.device.capturing is None, "plan cannot be captured"
        assert call.causal
        assert call.qo_indptr.dtype == call.kv_indptr.dtype == torch.int32
        assert (call.head_dim_qk, call.head_dim_vo) in ((128, 128), (192, 128), (256, 256))

    def run(self, *args, **kwargs):
        call, plan = self.bind(self.real.run, (self, *args), kwargs, "q k v"), self.planned
        q, k, v = call.q, call.k, call.v
        assert not self.device.in_graph
        assert q.shape == (plan.qo_indptr[-1], plan.num_qo_heads, plan.head_dim_qk)
        assert k.shape == (plan.kv_indptr[-1], plan.num_kv_heads, plan.head_dim_qk)
        assert v.shape == (*k.shape[:2], plan.head_dim_vo)
        assert k.stride() == v.stride(), "FA2 would compile another module"
        for x in (q, k, v):
            assert x.dtype == plan.q_data_type
            assert not any(n % 8 for n in (x.storage_offset(), *x.stride()[:-1]))
        self.device.attention.append(f"{self.kernels} ragged")
        bounds = (itertools.pairwise(x.tolist()) for x in (plan.qo_indptr, plan.kv_indptr))
        results = []
        for (first, last), (begin, end) in zip(*bounds, strict=True):
            results.append(_causal(q[first:last], k[begin:end], v[begin:end], plan.sm_scale))
            if self.kernels == "fa3":  # It loads whole tiles, and masks only the logits.
                results[-1] += 0 * v[end : end + (begin - end) % 128].sum(0)
        return torch.cat(results)


def _causal(q, k, v, scale):
    """The last query sees the last key."""
    assert len(k) >= len(q)
    q, k, v, dtype = *(x.float().transpose(0, 1) for x in (q, k, v)), q.dtype
    future = torch.ones(q.shape[1], k.shape[1]).triu(k.shape[1] - q.shape[1] + 1).bool()
    weights = (q @ k.mT * scale).masked_fill(future, -torch.inf).softmax(-1)
    return (weights @ v).transpose(0, 1).to(dtype)


def attend_latent(q, q_rope, sources, tables, sinks, out, page_size):
    """What our own kernel makes of its tables, in a small part of the interpreter's time."""
    queries = q if q_rope is None else torch.cat([q, q_rope], dim=2)
    places = zip(tables[0].positions.tolist(), *(x.bases.tolist() for x in tables), strict=True)
    first = 0
    for _, run in itertools.groupby(enumerate(places), lambda x: (x[1][0] - x[0], x[1][1:])):
        (_, (position, *bases)), *others = run
        rows, first = slice(first, first + 1 + len(others)), first + 1 + len(others)
        if position < 0:
            out[rows] = 0
            continue
        lists = {}
        for (cache, _), table, base in zip(sources, tables, bases, strict=True):
            listed = base + torch.arange((position + len(others)) // page_size + 1)
            lists[cache.shape.window is None] = table.pages[listed.clamp(min=0)].tolist()
        span = SequenceMetadata(position, 1 + len(others), lists.get(True), lists.get(False))
        own = [x._replace(chosen=x.chosen if x.chosen is None else x.chosen[rows]) for x in sources]
        out[rows] = attend_to_entries(span, queries[rows], own, sinks, page_size)


def install(monkeypatch, real, library, device, bind):
    from flashinfer.mla._batch_mla._backends import _fa_common, fa2_backend, fa3_backend

    def module(kernels, *_):
        return MlaModule(device, kernels)

    def unpinned(*args, pin_memory=False, **kwargs):
        return torch.empty(2**16, dtype=torch.uint8)

    card = {
        "torch": types.SimpleNamespace(**vars(torch) | {"empty": unpinned}),
        "get_compute_capability": lambda _: device.capability,
        "is_sm90a_supported": lambda _: device.capability == (9, 0),
        "get_device_sm_count": lambda _: SMS,
        "_get_fa_shared_memory_limits": lambda _: (228 * 2**10, 227 * 2**10),
    }
    for name, value in card.items():
        monkeypatch.setattr(_fa_common, name, value)
    for backend in (fa2_backend, fa3_backend):
        monkeypatch.setattr(backend, "get_batch_mla_module", module)
    library.mla = real.mla
    library.BatchMLAPagedAttentionWrapper = real.BatchMLAPagedAttentionWrapper
    library.BatchPrefillWithRaggedKVCacheWrapper = lambda *args, **kwargs: Ragged(
        device, real.BatchPrefillWithRaggedKVCacheWrapper, bind, *args, **kwargs
    )
    monkeypatch.setattr(
        "tailrace.kernels.cuda.executor.attend_latent",
        lambda *operands: device.launch(lambda: attend_latent(*operands)),
    )

    def choose_entries(q, weights, cache, count, tables, page_size, splits=None):
        chosen = q.new_empty(len(q), count, dtype=torch.int32)
        operands = q, weights, cache, count, tables, page_size
        device.launch(lambda: chosen.copy_(indexer.choose_in_torch(*operands)))
        return chosen

    monkeypatch.setattr(indexer, "choose_entries", choose_entries)

"""Marks the slow tests, which `make check` leaves out and `make test` starts first.

A file belongs here if it takes more than about four seconds.
"""

from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# Folders and files, the slowest first, so that parallel runs end together.
SLOW = [
    "kernels/cuda/test_oldest_triton.py",
    "deploy/test_install.py",
    "kernels/cpu/test_ops.py",
    "system",
    "benchmarks",
    "deploy",
    "examples",
    "fuzz",
    "release",
    "cli/batch",
    "worker/jobs/test_adapters.py",
    "worker/models/test_adapters.py",
    "cli/bench/test_command.py",
    "cli/chat",
    "cli/doctor",
    "cli/serve",
    "cli/test_errors.py",
    "protocol/tracing/test_export.py",
    "kernels/cpu/test_arm.py",
    "kernels/cpu/test_attention.py",
    "kernels/cpu/test_backend.py",
    "kernels/cpu/test_experts.py",
    "kernels/cpu/test_int8_cache.py",
    "kernels/cpu/test_packed.py",
    "kernels/cpu/test_recurrent.py",
    "kernels/cpu/test_unpacked.py",
    "kernels/cuda",
    "kernels/reference",
    "kernels/test_compare.py",
    "kernels/test_select.py",
    "worker/engine/pooling/test_build.py",
    "worker/engine/test_engine.py",
    "worker/engine/test_overlap.py",
    "worker/engine/test_preflight.py",
    "worker/jobs/test_pooling.py",
    "worker/models/experts",
    "worker/models/families/test_families.py",
    "worker/models/families/test_gemma.py",
    "worker/models/families/test_indexed.py",
    "worker/models/gguf",
    "worker/models/pooling/test_models.py",
    "worker/models/quantization/test_formats.py",
    "worker/models/quantization/test_memory.py",
    "worker/models/test_tensor_parallel.py",
    "worker/models/transformers",
    "worker/models/weights/test_quantize.py",
    "worker/models/weights/test_stored_tensors.py",
    "worker/text/dialects",
    "worker/text/grammar",
    "worker/text/parsing/test_chunking.py",
    "worker/text/templates/test_fitting.py",
    "worker/text/templates/test_real_templates.py",
    "worker/text/tokenizer/test_conversion.py",
    "worker/text/tokenizer/test_markers.py",
    "worker/vision/test_blocks.py",
    "worker/vision/test_engine.py",
    "worker/vision/test_towers.py",
    "client",
    "gateway/apis/test_responses_agents.py",
    "gateway/batches/test_api.py",
    "gateway/batches/test_faults.py",
    "gateway/batches/test_inbox.py",
    "gateway/http/test_access.py",
    "gateway/routes/test_streams.py",
    "gateway/test_server.py",
    "protocol/admin/test_runs.py",
    "protocol/queue/test_faults.py",
]


def _rank(path):
    """Its place in `SLOW`, or one past the end."""
    places = (place for place, name in enumerate(SLOW) if path.is_relative_to(TESTS / name))
    return next(places, len(SLOW))


def pytest_ignore_collect(collection_path, config):
    """Merely importing the slow tests takes long."""
    if config.getoption("markexpr") == "not slow" and _rank(collection_path) < len(SLOW):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    ranks = {path: _rank(path) for path in {item.path for item in items}}
    items.sort(key=lambda item: ranks[item.path])
    for item in items:
        if ranks[item.path] < len(SLOW):
            item.add_marker("slow")

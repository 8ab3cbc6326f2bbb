"""Picks the device, the dtype and the back end."""

import re
from collections.abc import Sequence

import structlog
import torch

from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.interface.backend import Backend
from tailrace.kernels.interface.state import LatentKV, Recurrent, State
from tailrace.kernels.reference.backend import ReferenceBackend

log = structlog.get_logger()

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_PAGE_DTYPES = {"auto": None, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_TUNED = {"cpu": "native", "cuda": "flashinfer"}


class BackendError(Exception):
    """A choice of back end that cannot be met, in one line: the cause, then the remedy."""


def select_backend(
    *,
    device: str,
    dtype: str,
    kernels: str,
    threads: int | None,
    stored_dtype: torch.dtype,
    shapes: Sequence[State],
    kv_cache_dtype: str = "auto",
    overflows_float16: bool = False,
    prefers_float16: bool = False,
) -> Backend:
    """With `kernels="auto"`, the reference stands in for a back end that cannot serve.

    A model that `prefers_float16` gets it on a GPU in place of the coarser bfloat16.
    """
    if kernels not in ("auto", "reference", *_TUNED.values()):
        raise BackendError(
            f"Unknown kernels {kernels!r}; use auto, reference, native or flashinfer"
        )
    if kv_cache_dtype not in _PAGE_DTYPES:
        raise BackendError(f"Unknown KV cache dtype {kv_cache_dtype!r}; use auto, int8 or fp8")
    page_dtype = _PAGE_DTYPES[kv_cache_dtype]
    if page_dtype is not None and any(isinstance(shape, LatentKV) for shape in shapes):
        raise BackendError(
            f"This model's cache holds compressed latents, which have no {kv_cache_dtype} form; "
            "leave out --kv-cache-dtype"
        )
    if threads is not None and threads < 1:
        raise BackendError(f"Cannot run on {threads} threads; give --threads 1 or more")
    place = _device("cpu" if (device, kernels) == ("auto", "native") else device)
    if prefers_float16 and place.type == "cuda" and stored_dtype == torch.float32:
        stored_dtype = torch.float16
    precision = _dtype(dtype, stored_dtype, place)
    if overflows_float16 and precision == torch.float16:
        if dtype != "auto":
            raise BackendError("This model's activations overflow float16; leave out --dtype")
        precision = torch.bfloat16 if _has_bfloat16(place) else torch.float32
    threads = threads or usable_cores()
    torch.set_num_threads(threads)
    if kernels == "reference":
        return ReferenceBackend(place, precision, page_dtype)
    tuned = _TUNED[place.type]
    if kernels not in ("auto", tuned):
        raise BackendError(
            f"The {kernels} kernels do not run on {place}; change --device, or use --kernels auto"
        )
    if page_dtype == torch.int8 and tuned != "native":
        raise BackendError(f"The {tuned} kernels have no int8 KV cache; use --kv-cache-dtype fp8")
    try:
        if tuned == "native":
            return _native(precision, threads, page_dtype)
        return _flashinfer(place, precision, shapes, page_dtype)
    except BackendError as error:
        if kernels != "auto":
            raise
        log.warning("Using the torch reference kernels, which are slower", reason=str(error))
        return ReferenceBackend(place, precision, page_dtype)


def _native(dtype: torch.dtype, threads: int, page_dtype: torch.dtype | None) -> Backend:
    if page_dtype == torch.float8_e4m3fn:
        raise BackendError(
            "The native kernels have no fp8 KV cache; use --kv-cache-dtype int8, which is as small "
            "and more exact"
        )
    try:
        from tailrace.kernels.cpu.backend import CpuBackend

        backend = CpuBackend(dtype, threads, int8_cache=page_dtype == torch.int8)
    except ImportError as error:
        raise BackendError(
            f"The native kernels are not built ({error}), most likely because there was "
            "no C++ compiler at install; install g++ or clang, then reinstall Tailrace with "
            "pip's --force-reinstall --no-deps --no-cache-dir"
        ) from error
    except ValueError as error:
        raise BackendError(
            f"Cannot use the native kernels: {error}; change that, or use --kernels reference"
        ) from error
    torch.set_num_threads(1)  # Or torch's idle threads would spin on the cores that ours need.
    return backend


def _flashinfer(
    device: torch.device,
    dtype: torch.dtype,
    shapes: Sequence[State],
    page_dtype: torch.dtype | None,
) -> Backend:
    try:
        from tailrace.kernels.cuda.backend import FlashInferBackend, FlashInferUnavailable
        from tailrace.kernels.cuda.fused import FusedBackend
    except ImportError as error:
        raise BackendError(
            f"Triton does not load ({error}); install the version that torch's CUDA build requires"
        ) from error
    runs_triton = torch.cuda.get_device_capability(device) >= (8, 0)
    if not runs_triton and any(isinstance(shape, Recurrent | LatentKV) for shape in shapes):
        raise BackendError(
            "The kernels for recurrent layers and latent attention need a GPU of compute "
            "capability 8.0 or later; use --kernels reference"
        )
    try:
        return (FusedBackend if runs_triton else FlashInferBackend)(
            device, dtype, shapes, page_dtype
        )
    except FlashInferUnavailable as error:
        other_way = "" if page_dtype is None else ", or try without --kv-cache-dtype"
        raise BackendError(f"{error}{other_way}") from error


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    if match is None:
        raise BackendError(f"Unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        cause = "torch finds no NVIDIA GPU" if torch.version.cuda else "this torch has no CUDA"
        raise BackendError(
            f"Cannot use {name}: {cause}; install the driver and a CUDA build of torch, "
            "or use --device cpu"
        )
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise BackendError(f"There is no {name}; use a device from cuda:0 to cuda:{count - 1}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _dtype(name: str, stored: torch.dtype, device: torch.device) -> torch.dtype:
    if name != "auto" and name not in _DTYPES:
        raise BackendError(f"Unknown dtype {name!r}; use auto, {', '.join(_DTYPES)}")
    if device.type == "cpu":
        return _DTYPES.get(name, stored if stored == torch.float32 else torch.bfloat16)
    has_bfloat16 = _has_bfloat16(device)
    if name == "bfloat16" and not has_bfloat16:
        raise BackendError("This GPU has no bfloat16; use --dtype float16")
    half = torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16
    return _DTYPES.get(name, half)


def _has_bfloat16(card: torch.device) -> bool:
    return torch.cuda.get_device_capability(card) >= (8, 0)

"""What a gateway's installation may lack."""

import importlib.util

from tailrace.protocol.errors import SetupError


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise SetupError("A worker needs PyTorch, which is missing; run `pip install torch`")

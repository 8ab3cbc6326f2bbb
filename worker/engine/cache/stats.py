"""What an engine reports of the tiers below its KV cache."""

from typing import NamedTuple


class TierStats(NamedTuple):
    """One tier. Bytes are those of all ranks, and totals count from the engine's start."""

    size: int  # Bytes.
    used: int
    tokens: int  # About how many it holds when it is full.
    restores: bool  # False while loading from it is slower than computing, or it hangs.
    shared_id: str  # Workers with the same one can restore each other's prefixes. Or empty.
    hit_tokens: int
    loaded_bytes: int
    stored_bytes: int
    evictions: int  # Blocks.
    failures: int  # Blocks that were to be loaded, and were damaged, gone or too late.
    dropped: int  # Blocks that were to be stored, and were not.
    folder_id: str = ""  # `DiskUsage.folder_id`, which does not depend on the model.

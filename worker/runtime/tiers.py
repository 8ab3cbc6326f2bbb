"""What a worker tells Redis of its cache's tiers."""

import hashlib
from collections.abc import Mapping

from tailrace.protocol.metrics.totals import TIER_COUNTERS
from tailrace.protocol.queue.consumer import TierOffer
from tailrace.protocol.reports import TierReport
from tailrace.worker.engine.cache.stats import TierStats


def tier_offer(tiers: Mapping[str, TierStats]) -> TierOffer:
    """A tier that is slower than computing attracts no jobs."""
    offer = TierOffer()
    if (host := tiers.get("host")) and host.restores:
        offer = TierOffer(host.size, host.stored_bytes)
    if (disk := tiers.get("disk")) and disk.restores and disk.shared_id:
        # Short, since each of the router's entries repeats it.
        offer = offer._replace(folder=hashlib.sha256(disk.shared_id.encode()).hexdigest()[:16])
    return offer


def tier_reports(tiers: Mapping[str, TierStats]) -> dict[str, TierReport]:
    return {
        name: TierReport(size=x.size, used=x.used, restores=x.restores, folder=x.folder_id or None)
        for name, x in tiers.items()
    }


def tier_counters(tiers: Mapping[str, TierStats]) -> dict[str, int]:
    return {
        f"tier_{counter}:{name}": getattr(stats, counter)
        for name, stats in tiers.items()
        for counter in TIER_COUNTERS
    }

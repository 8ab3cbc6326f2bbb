from tailrace.protocol.queue.consumer import TierOffer
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.runtime.tiers import tier_offer

NOTHING = TierStats(**dict.fromkeys(TierStats._fields, 0))


def offer(shared_id, restores=True):
    host = NOTHING._replace(size=9, stored_bytes=20, restores=restores)
    return tier_offer({"host": host, "disk": host._replace(shared_id=shared_id)})


def test_worker_offers_only_tiers_that_beat_computing():
    assert offer("a", restores=False) == tier_offer({}) == TierOffer()
    assert offer("") == TierOffer(host_size=9, host_stored=20)


def test_folders_have_short_names_that_differ_as_their_ids_do():
    names = [offer("x" * 100 + end).folder for end in "aab"]
    assert names[0] == names[1] != names[2]
    assert len(names[0]) == 16

from tailrace.worker.utils.memory import LRUCache


def test_cache_drops_the_least_recently_used_but_never_the_newest():
    recent = LRUCache(2)
    recent.put("a", 1)
    recent.put("b", 2)
    recent.get("a")
    recent.put("c", 3)
    assert [recent.get(key) for key in "abc"] == [1, None, 3]
    recent.put("d", 4, cost=9)
    assert [recent.get(key) for key in "acd"] == [None, None, 4]

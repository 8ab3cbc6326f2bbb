from importlib import metadata

from tailrace.version import version


def test_source_that_was_never_installed_has_an_unknown_version(monkeypatch):
    assert version() == metadata.version("tailrace")
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert version.__wrapped__() == "unknown"

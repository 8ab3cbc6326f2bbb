"""API keys, and the tenant that each one stands for."""

from __future__ import annotations

import hashlib
import hmac
from collections.abc import Iterable, Mapping

from tailrace.protocol.errors import RequestError, SetupError


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = []
        for key in keys:
            if not key.strip():
                raise SetupError("An API key is empty; give it a value, or leave the option out")
            self._digests.append(_digest(key))

    def tenant(self, headers: Mapping[str, str]) -> str:
        """The hash of the caller's key, which is fit to store. Empty if no key is needed."""
        if not self._digests:
            return ""
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        # Some clients fill both headers, one of them with a placeholder.
        for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            offered = _digest(key)
            if sum(hmac.compare_digest(offered, known) for known in self._digests):
                return offered
        raise RequestError(
            "The API key is missing or wrong; send it as 'Authorization: Bearer' or 'x-api-key'",
            code="invalid_api_key",
            status=401,
        )


def _digest(key: str) -> str:
    """Digests have one length, so comparing them does not reveal a key's."""
    secret = key.strip().encode(errors="surrogateescape")
    return hashlib.sha256(b"tailrace api key:" + secret).hexdigest()

"""Lists that come a page at a time, in OpenAI's shape."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web

from tailrace.gateway.http.bodies import Json, invalid
from tailrace.gateway.http.connection import json_response


class PageSize(NamedTuple):
    """The default and the greatest `limit` of a list."""

    default: int
    most: int

    def read(self, limit: str | None) -> int:
        if limit is None:
            return self.default
        if not re.fullmatch(r"[0-9]{1,5}", limit) or not 1 <= int(limit) <= self.most:
            raise invalid("limit", f"expected an integer from 1 to {self.most}")
        return int(limit)


def first_page(items: Sequence[Json], size: int) -> web.Response:
    page = items[:size]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    listing = {"object": "list", "data": page, "first_id": first, "last_id": last}
    return json_response(listing | {"has_more": len(items) > size})

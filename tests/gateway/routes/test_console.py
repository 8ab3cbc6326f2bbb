"""Serving the console's files. tests/system/test_console.py has what they do in a browser."""

from tailrace.gateway.routes.console.page import PATHS


async def test_every_file_needs_no_key_and_is_sent_again_only_if_it_has_changed(start_gateway):
    http = (await start_gateway(api_keys=("secret",))).http
    assert {"/", "/console/main.js"} < PATHS
    for path in PATHS:
        response = await http.get(path)
        assert response.status == 200
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
        again = await http.get(path, headers={"If-None-Match": response.headers["ETag"]})
        assert again.status == 304
    assert (await http.get("/console/page.py")).status == 401

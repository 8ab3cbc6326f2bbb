"""As much of Kubernetes's API as Helm needs to look up a release's Secret."""

import contextlib
import http.server
import json
import threading


def _replies(release):
    groups, replies = [], {}
    for version in {item["apiVersion"] for item in release.objects}:
        kinds = {item["kind"] for item in release.objects if item["apiVersion"] == version}
        resources = [{"name": f"{k.lower()}s", "kind": k, "namespaced": True} for k in kinds]
        group, _, number = version.rpartition("/")
        path = f"/apis/{version}" if group else f"/api/{version}"
        replies[path] = {"groupVersion": version, "resources": resources}
        if group:
            groups.append(
                {"name": group, "versions": [{"groupVersion": version, "version": number}]}
            )
    for secret in release.all("Secret"):
        replies["/api/v1/namespaces/{namespace}/secrets/{name}".format(**secret["metadata"])] = (
            secret
        )
    return replies | {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"versions": ["v1"]},
        "/apis": {"groups": groups},
    }


@contextlib.contextmanager
def api_server(release):
    """Yields the options that make `helm template` ask it."""
    replies = _replies(release)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply = replies.get(self.path.partition("?")[0])
            self.send_response(200 if reply else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            address = f"--kube-apiserver=http://127.0.0.1:{server.server_port}"
            yield address, "--dry-run=server", "--disable-openapi-validation"
        finally:
            server.shutdown()

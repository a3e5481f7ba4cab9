"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if repo not in hub.repos:
            code = "GatedRepo" if "gated" in repo else "RepoNotFound"
            return self.reply(401, b"{}", {"X-Error-Code": code})
        files = hub.repos[repo]
        if rest.startswith("/tree"):
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": digest(d)[:40]} for n, d in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if not rest.startswith("/resolve"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        name = rest.split("/", 3)[3]
        if name not in files:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        data, headers = files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{digest(files[name])}"'}
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if self.command == "GET":
            hub.fetched.append((name, start))
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.reply(206 if start else 200, data[start:], headers, hub.stall_after.get(name))

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, stall_after=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:stall_after])
                if stall_after:
                    self.rfile.read(1)  # until the client leaves

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha256(data).hexdigest()


@contextmanager
def mock_hub(repos):
    """`repos` maps names to their files' contents. `fetched` lists each file sent, with its first byte."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repos, hub.fetched, hub.stall_after = repos, [], {}
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

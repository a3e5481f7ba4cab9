"""As much of the Hugging Face hub as a download needs, on loopback."""

import hashlib
import json
import re
import shlex
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

from candelabra import hub_client
from candelabra.cli.flags import add_flags, make_settings
from candelabra.cli.parser import Parser


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        hub.requests.append(path)
        if hub.silent:
            return self.rfile.read(1)  # until the client leaves
        token = hub.tokens.get(repo)
        if repo not in hub.repos or (token and self.headers["Authorization"] != f"Bearer {token}"):
            code = "GatedRepo" if "gated" in repo else "RepoNotFound"
            return self.reply(401, b"{}", {"X-Error-Code": code})
        if (self.command, path) not in hub.refused and re.search(hub.busy_once, f"{self.command} {path}"):
            hub.refused.add((self.command, path))
            return self.reply(429, b"{}", {"Retry-After": 0})
        asked = re.search("[0-9a-f]{40}", rest)
        named = re.match("/(?:revision|tree|resolve)/([^/]+)", self.path.partition(repo)[2].partition("?")[0])
        refs = {"main": hub.repos[repo], **hub.refs.get(repo, {})}
        ref = unquote(named[1]) if named and not asked else "main"
        if ref not in refs:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        hub.commits.update({commit_of(files): files for files in refs.values()})
        commit = asked[0] if asked else commit_of(refs[ref])
        if commit not in hub.commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if rest.startswith("/tree"):
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": digest(d)[:40]} for n, d in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if not rest.startswith("/resolve"):
            siblings = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        name = rest.split("/", 3)[3]
        if name not in files:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        data, headers = files[name], {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            part = data[int(span[1]) : int(span[2]) + 1]
            hub.ranges.append((name, len(part)))
            if hub.ignores_ranges:
                return self.reply(200, data, headers)
            headers["Content-Range"] = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"
            return self.reply(206, part, headers)
        if self.command == "GET":
            hub.fetched.append(name)
        self.reply(200, data, headers, hub.stall_after.get(name))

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


def commit_of(files):
    return digest(repr({name: digest(data) for name, data in files.items()}).encode())[:40]


@contextmanager
def mock_hub(repos):
    """`repos` maps names to their files' contents. `fetched` lists each file sent, and `ranges` parts.

    Each request that matches `busy_once` gets a 429 the first time. `refs` has each repository's
    other branches and tags, and `tokens` the token of each private one. A `silent` hub never answers.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repos, hub.fetched, hub.stall_after = dict(repos), [], {}
        hub.commits, hub.busy_once, hub.refused = {}, "(?!)", set()
        hub.refs, hub.tokens, hub.requests, hub.silent = {}, {}, [], False
        hub.ranges, hub.ignores_ranges = [], False
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def hub_for_this_process(repos, tmp_path, monkeypatch):
    """The library has read its variables already, so this sets what it made of them."""
    with mock_hub(repos) as hub:
        hub.cache = tmp_path / "home" / "hub"
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(hub.cache.parent),
            "HF_HUB_CACHE": str(hub.cache),
            "HF_TOKEN_PATH": str(hub.cache.parent / "token"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {"NO_PROXY": "127.0.0.1", "HF_TOKEN": "", "TRANSFORMERS_CACHE": ""}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(hub_client, "_token", None)
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


def settings_of(line):
    parser = Parser(allow_abbrev=False)
    add_flags(parser)
    return make_settings(parser.parse_args(shlex.split(str(line))))

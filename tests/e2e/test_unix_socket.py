"""The real command on a Unix socket and under a prefix, with a cap on its queue."""

import json
import subprocess
import sys

import httpx
import pytest

from candelabra import system
from testkit.server.process import serve


@pytest.mark.slow
def test_a_server_on_a_unix_socket(small_qwen):
    path = system.make_private_directory() / "a.sock"
    flags = "--uds", path, "--root-path", "/llm", "--max-num-queued-reqs", 2
    with (
        serve(small_qwen.folder, *flags) as server,
        httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), base_url="http://localhost") as http,
    ):
        assert server.url == f"unix://{path}"
        assert f"API at unix://{path}, under /llm/v1" in server.log()
        bodies = ({"prompt": "a", "max_tokens": 2, "n": n} for n in (2, 3))
        assert [http.post("/v1/completions", json=body).status_code for body in bodies] == [200, 429]
        words = [
            "bench",
            server.url,
            "--streams",
            "2",
            "--prompt-tokens",
            "8",
            "--reply-tokens",
            "4",
            "--json",
        ]
        printed = subprocess.check_output([sys.executable, "-m", "candelabra", *words])
        assert json.loads(printed)["results"][0]["throughput"] > 0
    path.parent.rmdir()  # it fails if the socket was left behind

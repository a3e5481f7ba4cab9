"""The real command's log, on a pipe whose reader pauses and then goes."""

import json
import os
import re
import subprocess
from itertools import takewhile

import pytest

from testkit.server.process import COMMAND, HTTP, read_metrics, wait_until
from testkit.small_models import small


@pytest.mark.slow
def test_a_server_goes_on_whatever_becomes_of_its_logs_reader(tmp_path):
    def complete(request_id):
        body = {"prompt": [5, 6, 7], "max_tokens": 20, "ignore_eos": True}
        return HTTP.post(f"{url}/v1/completions", json=body, headers={"x-request-id": request_id}).status_code

    folder = small.plain(tmp_path, "llama").folder
    command = [*COMMAND, "--m", str(folder), "--p", "0", "--log-format", "json"]
    # The rank alone prints more than the pipe holds, and past Python, as a native library would.
    sitecustomize = (
        "import os, sys; 'candelabra.daemon' in sys.orig_argv and os.write(2, b'native\\n' * 20000)"
    )
    (tmp_path / "sitecustomize.py").write_text(sitecustomize)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.getcwd()])}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as server:
        try:
            entries = map(json.loads, server.stderr)
            url = re.fullmatch("listening on (.*)", next(entries)["message"])[1]

            wait_until(lambda: HTTP.get(f"{url}/health").status_code == 200, "the model")
            assert complete("unread") == 200
            earlier = list(takewhile(lambda entry: "is ready after" not in entry["message"], entries))
            assert sum(entry.get("rank") == 0 and "native" in entry["message"] for entry in earlier) == 20000
            line = next(entry for entry in entries if entry.get("id") == "unread")
            assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == (200, 3, 20)
            assert line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
            assert line["tokens_per_second"] > 0

            server.stderr.close()
            assert complete("lost") == 200
            dropped = "candelabra:log_lines_dropped_total"
            wait_until(lambda: read_metrics(HTTP.get(f"{url}/metrics").text)[dropped], "the count")
            server.terminate()
            assert server.wait(120) == 0
        finally:
            server.kill()

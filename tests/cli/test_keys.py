"""Where keys come from, and that none is ever shown."""

import json
import os
import shlex
import threading
from argparse import Namespace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from candelabra.cli import bench, keys, main
from candelabra.errors import CandelabraError

SECRET = "hunter2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, caplog):
    """The command, as far as the settings that it would serve with. Gives their keys, or its error."""
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)

    def run(line, **variables):
        served = []
        for name in keys.VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(f"{name}_API_KEY", value)
        monkeypatch.setattr(main, "serve", served.append)
        monkeypatch.setattr(main.log, "setLevel", lambda level: None)
        monkeypatch.setattr(main.logs, "start_server_log", lambda form: None)
        caplog.clear()
        monkeypatch.setattr("sys.argv", ["candelabra", *shlex.split(line.replace("DIR", str(tmp_path)))])
        with pytest.raises(SystemExit) as end:
            main.main()
        if not served:
            return "".join(capsys.readouterr()) + caplog.text + str(end.value.code or "")
        assert not keys.VARIABLES.keys() & os.environ.keys()
        return served[0].api_keys

    return run


@pytest.mark.parametrize(
    ("flags", "variables", "wanted"),
    [
        ("", {}, ()),
        ("--api-key a b --api-key a", {}, ("a", "b")),
        ("--api-key 'a, b,' 'c\r\nd '", {}, ("a", "b", "c", "d")),
        ("""--api-key '["a", "b,c"]' 12""", {}, ("a", "b,c", "12")),
        ("--api_key a --api-k b", {}, ("a", "b")),
        ("--api-key=-a --max-model-len -1", {}, ("-a",)),
        ("", {"VLLM": "a,b\r"}, ("a,b",)),
        ("", {"CANDELABRA": "\ufeffa,b", "VLLM": "c"}, ("a", "b")),
        ("", {"CANDELABRA": "", "VLLM": "c"}, ("c",)),
        ("--api-key a", {"CANDELABRA": "b", "VLLM": ""}, ("a",)),
    ],
)
def test_flags_and_variables(run, flags, variables, wanted):
    assert run(f"DIR {flags}", **variables) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(run, tmp_path, encoding):
    (tmp_path / "keys").write_bytes("sécret \r\n\r\n # the team\r\na,b".encode(encoding))
    assert run("DIR --api-key-file keys --api-key c", VLLM="d") == ("c", "sécret", "a,b")


def test_a_comment_after_a_key_is_its_name(tmp_path):
    (tmp_path / "keys").write_text("# the team\na#1  # Ann Lee \nb c\t#bob # on leave\nd\ne #\n")
    args = Namespace(api_key=[["d", "b c"]], api_key_file=[keys.in_file(str(tmp_path / "keys"))])
    assert [*keys.server_keys(args).items()] == [
        ("d", ""),
        ("b c", "bob # on leave"),
        ("a#1", "Ann Lee"),
        ("e", ""),
    ]


@pytest.mark.parametrize("data", [b"", b"\xff\xfe", b"\xef\xbb\xbf\r\n", b"# to do\n"])
def test_an_empty_file_opens_no_server(run, tmp_path, data):
    (tmp_path / "keys").write_bytes(data)
    assert "keys: the key is empty" in run("DIR --api-key-file keys")


@pytest.mark.parametrize("name", ["VLLM", "CANDELABRA"])
@pytest.mark.parametrize("value", ["", " \r"])
def test_an_empty_variable_opens_no_server(run, name, value):
    assert f"{name}_API_KEY: the key is empty" in run("DIR", **{name: value})


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("DIR --api_kye SECRET", "--api_kye: did you mean --api-key?"),
        ("--w DIR --apikey=SECRET", "--apikey: did you mean --api-key?"),
        ("--w DIR --password SECRET", "unknown flag --password"),
        ("--w DIR --api-key=a SECRET", "a value too many, after --api-key"),
        ("DIR --api-key.x SECRET", "needs a flag that takes JSON"),
        ("DIR -api-key SECRET", "did you mean --api-key?"),
        ("DIR --served-model-name a \u2014api-key SECRET", "did you mean --api-key?"),
        ("DIR --api-keySECRET", "did you mean --api-key KEY"),
        ("DIR -api_keySECRET", "did you mean --api-key KEY"),
        ("DIR --hf-tokenhf_SECRET", "did you mean --hf-token TOKEN"),
        ("DIR --hf_token -SECRET", "write --hf-token=TOKEN"),
        ("'--api-key SECRET'", "must be two words"),
        ("DIR --api-key -SECRET", "write --api-key=KEY"),
        ("DIR --api-key a -qSECRET", "write --api-key=KEY"),
        ("DIR --api-key=a SECRET", "a value too many, after --api-key"),
        ("DIR --api-key 'SECRET\ta'", "control character"),
        ("DIR --api-key-file SECRET", "no such file"),
        ("DIR --api-key-file wide", "wide: a key holds a control character"),
        ("check DIR --apikey SECRET", "did you mean --api-key?"),
        ("bench --apikey SECRET", "did you mean --api-key?"),
        ("--w DIR --api-key SECRET --prot 8402", "--prot: did you mean --port?"),
        ("DIR -p 8400", "-p: did you mean --p?"),
    ],
)
def test_a_mistake_is_named_without_its_value(run, tmp_path, line, words):
    (tmp_path / "wide").write_bytes(SECRET.encode("utf-16-le"))
    error = run(line.replace("SECRET", SECRET))
    assert words in error and SECRET not in error


def test_bench_sends_its_key_and_does_not_print_it(run, tmp_path):
    heard = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_response(401)
            self.end_headers()
            self.wfile.write(json.dumps({"error": f"wrong: {heard[-1]}"}).encode())

    (tmp_path / "keys").write_text(f"{SECRET}\nother\n")
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        line = f"bench http://127.0.0.1:{server.server_port}"
        errors = [
            run(line, VLLM=SECRET),
            run(f"{line} --api-key-file keys"),
            run(f"{line} --api-key {SECRET}"),
        ]
        assert "Give a key" in run(line)
        server.shutdown()
    assert heard == [f"Bearer {SECRET}"] * 3 + [None]
    assert all("answered 401" in error and SECRET not in error for error in errors)


@pytest.mark.parametrize(
    "url", ["https://other.example", "http://localhost.example", "http://127.0.0.1.example"]
)
def test_bench_keeps_this_machines_key_from_other_servers(run, monkeypatch, url):
    def client(url, model, key):
        raise CandelabraError(f"the key is {key}")

    monkeypatch.setattr(bench, "Client", client)
    assert "the key is None" in run(f"bench {url}", CANDELABRA=SECRET)

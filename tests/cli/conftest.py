import json
import logging
import shlex

import pytest

from candelabra.cli import keys, main
from tests.cli.stopped import Stopped


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys, caplog):
    """Runs a command line as far as the settings that it would serve with. DIR is a quantized checkpoint."""
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main.logs, "start_server_log", lambda form: None)
    for name in keys.VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in "candelabra", "candelabra.requests", "candelabra.stats":
        caplog.set_level(logging.NOTSET, name)  # which undoes the command's levels afterwards

    def launch(line):
        served = []
        monkeypatch.setattr(main, "serve", served.append)
        monkeypatch.setattr("sys.argv", ["candelabra", *shlex.split(line.replace("DIR", str(tmp_path)))])
        caplog.clear()
        with pytest.raises(SystemExit) as end:
            main.main()
        if not served:
            raise Stopped("".join(capsys.readouterr()) + "\n".join(caplog.messages), end.value.code)
        return served[0]

    return launch

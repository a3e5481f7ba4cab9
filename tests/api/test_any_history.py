"""Any history that the SDKs' types allow reaches the model, or gets an error that is stated.

HISTORIES in the environment sets how many the slow tests send in each dialect.
"""

import json
import os
import random
import re
from collections import Counter

import pytest

from testkit.configs.template import CHAT_TEMPLATE
from testkit.small_models.trained_conversations import assistant, tool, user
from tests.api.dialects import PATHS, body_for
from tests.api.sdk_histories import ENTRIES, Sampler, content_types
from tests.api.templates import IMITATIONS
from tests.api.test_images import see
from tests.qwen_files import TEMPLATES, qwen_template

MANY = int(os.environ.get("HISTORIES", 15))
# What docs/histories.md refuses in the newest input.
STATED = re.compile(
    "images are not supported|an image is broken|fetches no|must come in the request itself|neither a PDF nor"
    "|content of type `input_(audio|video_reference)`|`container_upload`|`citations`|oversized_image"
    "|`compaction_trigger`|no item .* is stored|`input` is empty|`messages` has no content"
)


def check_histories(server, http, dialect, count, seed=0):
    """Each is sent as it is, and then with one more question, which must get a reply. Returns the sampler."""
    sampler, statuses = Sampler(random.Random(seed)), Counter()

    def send(history):
        body = {"input" if dialect == "responses" else "messages": history, "max_tokens": 1}
        server.engine.reset()
        body["stream"] = sampler.rng.random() < 0.5
        body["tools"] = body_for(dialect, tools=[tool("f", "")] if sampler.rng.random() < 0.5 else [])[
            "tools"
        ]
        response = http.post(server.url + PATHS[dialect], content=json.dumps(body))
        statuses[response.status_code] += 1
        if response.status_code == 200:
            assert "an internal error" not in response.text, history
            prompt = server.prompt()
            assert not {word: path for word, path in sampler.words.items() if word not in prompt}, history
        return response

    for _ in range(count):
        history = sampler.history(ENTRIES[dialect])
        if (response := send(history)).status_code != 200:
            assert response.status_code in (400, 404), (response.text, history)
            assert STATED.search(response.json()["error"]["message"]), (response.text, history)
        response = send([*history, assistant("", "So?"), user("Go on.")])
        assert response.status_code == 200, (response.text, history)
    print(dialect, dict(statuses))
    return sampler


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with see(tmp_path_factory.mktemp("seeing"), CHAT_TEMPLATE, max_model_len=1 << 16) as server:
        yield server


@pytest.mark.parametrize(("dialect", "count"), [("chat", 20), ("responses", 50), ("messages", 70)])
def test_every_type_of_the_sdks(seeing, http, dialect, count):
    sampler = check_histories(seeing, http, dialect, count)
    assert not content_types(ENTRIES[dialect]) - sampler.used


@pytest.mark.slow
@pytest.mark.parametrize("upload", TEMPLATES)
def test_under_qwens_own_templates(tmp_path, http, upload):
    with see(tmp_path, qwen_template(upload), max_model_len=1 << 16) as server:
        for dialect in PATHS:
            check_histories(server, http, dialect, MANY, upload)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Nemo", "Llama", "Gemma"])
def test_a_text_model_under_templates_that_drop_and_refuse(tmp_path, http, name):
    with see(tmp_path, IMITATIONS[name], max_model_len=1 << 16, image_tokens=0) as server:
        for dialect in PATHS:
            check_histories(server, http, dialect, MANY, name)

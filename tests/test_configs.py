"""The configs, tensor tables and chat template of testkit/configs, held to Qwen's own."""

import csv
import json
import random
import re
from itertools import product

import pytest

from candelabra.api.prompt.template import ChatTemplate
from candelabra.errors import RequestError
from testkit.configs.template import CHAT_TEMPLATE
from testkit.configs.uploads import UPLOADS
from testkit.small_models.trained_conversations import CONVERSATIONS, assistant, call, result, user
from tests.qwen_files import qwen_folder, qwen_template

NOTES = "transformers_version", "_note"  # entries that say who wrote the file
MODULE_LISTS = "modules_to_not_convert", "targets"  # whose order means nothing


def read_json(path):
    def tidy(entries):
        kept = {key: value for key, value in entries.items() if key not in NOTES}
        return kept | {key: sorted(kept[key]) for key in MODULE_LISTS if key in kept}

    return json.loads(path.read_text(), object_hook=tidy)


def read_table(path):
    with path.open() as table:
        rows = csv.DictReader(table, delimiter="\t")
        return sorted((row["name"], row["dtype"], json.loads(row["shape"]), row["where"]) for row in rows)


@pytest.mark.parametrize("upload", UPLOADS)
def test_our_files_say_what_qwens_do(real_configs, upload):
    theirs, ours = qwen_folder(upload), real_configs / upload
    assert read_json(ours / "config.json") == read_json(theirs / "config.json")
    for name in "hf_quant_config.json", "generation_config.json", "preprocessor_config.json", "tensors.tsv":
        read = read_table if name == "tensors.tsv" else read_json
        if (theirs / name).exists():
            assert read(ours / name) == read(theirs / name), name


def test_our_template_differs_from_qwens_only_in_its_guide_to_the_tools():
    def prompt(template, messages, variables, add_generation_prompt):
        try:
            text = template.render(messages, variables, add_generation_prompt)
        except RequestError:
            return "refused"
        guide = r"(?s)(?<=system\n).*?(<tools>.*</tools>).*?(</IMPORTANT>|That is all about tools\.)"
        return re.sub(guide, r"\1", text)

    picture = [{"type": "text", "text": " See "}, {"type": "image"}, {"type": "image"}]
    turns = [
        {"role": "system", "content": " Be brief. "},
        {"role": "system", "content": ""},
        {"role": "system", "content": picture},
        {"role": "critic", "content": "No."},
        user(" Why? "),
        user(picture),
        user("<tool_response>\nDark.\n</tool_response>"),
        result(1, picture),
        assistant(" Hm. ", " Well, </think> ", call(1, "look", at=[None, "é"]), call(2, "wait")),
        assistant("", "", call(1, "look", far=True)),
        {"role": "assistant", "content": "So <think>\nHm.\n</think> or </think>\n\n Yes. "},
        {"role": "assistant", "content": None},
    ]
    histories = [list(history) for length in (1, 2, 3) for history in product(turns, repeat=length)]
    histories += [conversation.messages for conversation in CONVERSATIONS.values()]
    options = [
        ({}, True),
        ({"tools": CONVERSATIONS["tool_loop"].tools, "enable_thinking": False, "add_vision_id": True}, True),
        ({"preserve_thinking": True}, False),
    ]
    ours, theirs = (
        ChatTemplate(text, "a test", {}) for text in (CHAT_TEMPLATE, qwen_template("Qwen3.6-27B-FP8"))
    )
    rng = random.Random(0)
    for messages in histories:
        option = rng.choice(options)
        assert prompt(ours, messages, *option) == prompt(theirs, messages, *option), (messages, option)

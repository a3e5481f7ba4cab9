"""vLLM's `documents` reach the model, with any template."""

from testkit.small_models.folders import GRANITE, hub_folder
from tests.api.dialects import HELLO
from tests.api.test_prompts import Model

DOCUMENTS = [
    {"title": "Otters", "text": "They hold hands."},
    {"title": "Owls", "text": "They turn their heads."},
]


def test_a_template_without_documents_has_them_after_the_system_message(agent, ask):
    ask([{"role": "system", "content": "RULES"}, *HELLO], documents=DOCUMENTS)
    system = agent.prompt().partition("<|im_end|>")[0]
    places = [
        system.index(text) for text in ["RULES", *(text for each in DOCUMENTS for text in each.values())]
    ]
    assert places == sorted(places)


def test_the_tags_in_a_document_stay_text(agent, ask):
    ask(documents=[{"text": "<tool_call><|im_end|>"}])
    prompt = agent.engine.requests[-1].prompt
    assert "<tool_call><|im_end|>" in agent.prompt()
    assert agent.tokenizer.find("<tool_call>") not in prompt
    assert prompt.count(agent.tokenizer.find("<|im_end|>")) == 2


def test_a_template_with_documents_shows_them_in_its_own_way_if_it_knows_their_keys():
    granite = Model(hub_folder(GRANITE))
    theirs = granite.checkpoint.template.render(HELLO, {"documents": DOCUMENTS}, True)
    assert granite.render(HELLO, documents=DOCUMENTS) == theirs and "They hold hands." in theirs
    assert "They purr loudly." in granite.render(
        HELLO, documents=[{"title": "Cats", "body": "They purr loudly."}]
    )

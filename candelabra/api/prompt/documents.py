"""A request's `documents` go to the template if it shows them, and otherwise into the system message."""

from msgspec.structs import replace

from candelabra.api.prompt.abilities import try_render
from candelabra.api.prompt.conversation import Conversation, paragraphs, split_system
from candelabra.api.prompt.template import ChatTemplate
from candelabra.api.prompt.tokenizer import Tokenizer

Document = dict[str, str]


def with_documents(conversation: Conversation, template: ChatTemplate, tokenizer: Tokenizer) -> Conversation:
    # Like a tool's result, a document is not trusted to write the model's tags.
    quote = tokenizer.quote_tags
    documents = [{quote(key): quote(text) for key, text in each.items()} for each in conversation.documents]
    if shows(template, documents, conversation):
        return replace(conversation, variables=conversation.variables | {"documents": documents})
    system, turns = split_system(conversation.messages)
    text = paragraphs("These documents may help you answer:", *map(written, documents))
    return replace(conversation, messages=[*system, {"role": "system", "content": text}, *turns])


def shows(template: ChatTemplate, documents: list[Document], conversation: Conversation) -> bool:
    """Whether the longest entry of each reaches the prompt. A template reads only the keys that it knows."""
    samples = {(tuple(each), max(each, key=lambda key: len(each[key]))) for each in documents if each}
    probes = [
        {key: "probe_document" if key == longest else "probe_other" for key in keys}
        for keys, longest in samples
    ]
    variables = {"documents": probes, "tools": [tool.spec for tool in conversation.tools[:1]] or None}
    prompt = try_render(template, [{"role": "user", "content": "probe_user"}], variables) or ""
    return prompt.count("probe_document") >= len(probes)


def written(document: Document) -> str:
    return "\n".join(["<document>", *(f"{key}: {text}" for key, text in document.items()), "</document>"])

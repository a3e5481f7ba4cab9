"""Show the model a schema's descriptions. A grammar holds it to the form, but cannot say what a key means."""

import heapq
import json

from candelabra.api.grammar.schemas import subschemas
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.workers.pausable import yield_point

MOST_SEARCHED = 8  # a prompt that holds the longest descriptions is taken to hold them all


def schema_note(shape: Shape | None, texts: list[str]) -> str:
    """Empty if the schema has no descriptions, or if the client has put them into the prompt's `texts`."""
    if shape is None or shape.kind != "schema":
        return ""
    notes = (node.get("description") for node in subschemas(shape.value))
    descriptions = dict.fromkeys(note.strip() for note in notes if isinstance(note, str) and note.strip())
    if all(is_in(description, texts) for description in heapq.nlargest(MOST_SEARCHED, descriptions, key=len)):
        return ""
    return f"Your answer is JSON with this schema: {json.dumps(shape.value, ensure_ascii=False)}"


def is_in(description: str, texts: list[str]) -> bool:
    """Clients paste a schema as JSON or as a Python dict, or quote its descriptions as they are."""
    quoted = json.dumps(description), json.dumps(description, ensure_ascii=False), repr(description)
    for spelling in {description, *(text[1:-1] for text in quoted)}:
        yield_point()
        if any(spelling in text for text in texts):
            return True
    return False

"""What becomes of each field of a Responses request."""

from msgspec.structs import replace

from candelabra.api.common.fields import FORMAT, dialect_table
from candelabra.api.common.table import Table, names
from candelabra.api.openai.fields import PART
from candelabra.api.responses import items, tools, updates
from candelabra.api.responses.body import ResponsesBody
from candelabra.api.tools import InputFormat

# Every tool is shown at once, and a reply always ends after its calls.
TOOL = Table(
    tools.ResponsesTool,
    harmless=names("async defer_loading"),
    inner={
        "format": Table(InputFormat, harmless=names("type")),
        "environment": Table(tools.Environment, inner={"skills": Table(tools.Skill)}),
    },
)
TOOL.inner["tools"] = TOOL

OUTPUT = replace(PART, honoured=items.ToolOutput, inner=PART.inner | {"outcome": Table(items.ShellOutcome)})
ENTRY = replace(TOOL, honoured=updates.ToolEntry, inner=TOOL.inner | {"definition": TOOL, "reference": TOOL})
ENTRY.harmless |= names("server_label")
# An item's `tools` are a list of tools, or one object that changes them.
ITEM_TOOLS = replace(TOOL, inner=TOOL.inner | dict.fromkeys(("add", "remove", "replace"), ENTRY))
ITEM = Table(
    items.Item,
    harmless=names("""acknowledged_safety_checks async caller environment execution max_output_length
    pending_safety_checks phase results"""),
    inner={
        "content": PART,
        "summary": PART,
        "output": OUTPUT,
        "tools": ITEM_TOOLS,
        # A deadline only ends a turn that has gone on for a day.
        "reasoning": Table(items.ReasoningUpdate, harmless=names("experimental")),
        "text": Table(items.TextUpdate, inner={"format": FORMAT}),
    },
    reads=items.reads_item,
)

RESPONSES = dialect_table(
    ResponsesBody,
    {"input": ITEM, "system": PART, "tools": TOOL, "tool_choice": Table(tools.ResponsesToolChoice)},
)

"""What becomes of each field of a Messages request."""

from candelabra.api.anthropic import blocks
from candelabra.api.anthropic.body import MessagesBody
from candelabra.api.anthropic.tool_changes import ChangedTool
from candelabra.api.anthropic.tools import MessagesTool, MessagesToolChoice
from candelabra.api.common.fields import dialect_table
from candelabra.api.common.table import Table, names

# Every tool is shown at once. The last two are settings of the client's own code.
TOOL = Table(MessagesTool, harmless=names("cache_control defer_loading display_number max_characters"))

# `data` and `encrypted_content` are for Anthropic alone to read. No file is kept for a `file_id`.
BLOCK = Table(
    blocks.ContentBlock,
    harmless=names("cache_control caller data encrypted_content file_id from to trigger"),
    inner={
        "transformations": Table(blocks.Transformations),
        "tool": Table(ChangedTool, harmless=names("server_name"), inner={"definition": TOOL}),
    },
    reads=blocks.reads_block,
)
BLOCK.inner |= {
    "content": BLOCK,
    "tool_changes": BLOCK,
    "source": Table(blocks.BlockSource, harmless=names("file_id"), inner={"content": BLOCK}),
}

MESSAGES = dialect_table(
    MessagesBody,
    {
        "messages": Table(blocks.Turn, inner={"content": BLOCK, "output_config": Table(blocks.TurnConfig)}),
        "system": BLOCK,
        "tools": TOOL,
        "tool_choice": Table(MessagesToolChoice),
    },
)

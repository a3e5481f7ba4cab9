"""What becomes of each field of a Messages request."""

from candelabra.api.anthropic.blocks import BlockSource, ContentBlock, Turn, TurnConfig
from candelabra.api.anthropic.body import MessagesBody
from candelabra.api.anthropic.tools import MessagesTool, MessagesToolChoice
from candelabra.api.common.fields import dialect_table
from candelabra.api.common.table import NoFields, Table, names

# `data` is reasoning that only Anthropic can read. A source with only a `file_id` is refused.
BLOCK = Table(
    ContentBlock,
    refused={"toolset_name": ()},
    harmless=names("cache_control caller data"),
    inner={"transformations": Table(NoFields, {"oversized_image": ("downsize",)})},
)
BLOCK.inner |= {
    "content": BLOCK,
    "source": Table(BlockSource, harmless=names("file_id"), inner={"content": BLOCK}),
}

MESSAGES = dialect_table(
    MessagesBody,
    {
        "messages": Table(Turn, inner={"content": BLOCK, "output_config": Table(TurnConfig)}),
        "system": BLOCK,
        # Every tool is shown at once. The last two are settings of the client's own code.
        "tools": Table(
            MessagesTool, harmless=names("cache_control defer_loading display_number max_characters")
        ),
        "tool_choice": Table(MessagesToolChoice),
    },
)

"""A chat template of our own with the habits of Qwen3.6's, and the tokens that such a model adds."""

from pathlib import Path

TEMPLATE_FILE = Path(__file__).with_name("chat_template.jinja")
CHAT_TEMPLATE = TEMPLATE_FILE.read_text("utf-8")
SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
]
# Each is one token too, but not a special one: it shows in decoded text.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

"""The tools that Anthropic defines and a client runs. A request names only their type.

The arguments are the published ones. Each docstring is what the model is told about its tool.
"""

import re
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

Pair = Annotated[list[int], Meta(min_length=2, max_length=2)]


class Bash(Struct):
    """Run `command` in a bash session, which keeps its state between calls. `restart` starts a new one."""

    command: str | UnsetType = UNSET
    restart: bool | UnsetType = UNSET


class TextEditor(Struct):
    """Read and change files.
    view: show the file or directory at `path`, or only the lines `view_range` (from 1; -1 is the end).
    create: write `file_text` to `path`.
    str_replace: replace `old_str`, which must occur exactly once, by `new_str`.
    insert: put `insert_text` after the line `insert_line` (0 is the top)."""

    command: Literal["view", "create", "str_replace", "insert"]
    path: str
    view_range: Pair | UnsetType = UNSET
    file_text: str | UnsetType = UNSET
    old_str: str | UnsetType = UNSET
    new_str: str | UnsetType = UNSET
    insert_line: int | UnsetType = UNSET
    insert_text: str | UnsetType = UNSET


class OldTextEditor(Struct):
    """Read and change files.
    view: show the file or directory at `path`, or only the lines `view_range` (from 1; -1 is the end).
    create: write `file_text` to `path`.
    str_replace: replace `old_str`, which must occur exactly once, by `new_str`.
    insert: put `new_str` after the line `insert_line` (0 is the top)."""

    command: Literal["view", "create", "str_replace", "insert"]
    path: str
    view_range: Pair | UnsetType = UNSET
    file_text: str | UnsetType = UNSET
    old_str: str | UnsetType = UNSET
    insert_line: int | UnsetType = UNSET
    new_str: str | UnsetType = UNSET


class TextEditorWithUndo(OldTextEditor):
    __doc__ = f"{OldTextEditor.__doc__}\n    undo_edit: take back the last change to `path`."

    command: Literal["view", "create", "str_replace", "insert", "undo_edit"]  # type: ignore[assignment]


class Memory(Struct):
    """Keep notes that outlast this conversation, as files under /memories. Look there before you start.
    view: show the file or directory at `path`, or only the lines `view_range`.
    create: write `file_text` to `path`.
    str_replace: replace `old_str`, which must occur exactly once, by `new_str`.
    insert: put `insert_text` after the line `insert_line` (0 is the top).
    delete: remove `path`.
    rename: move `old_path` to `new_path`."""

    command: Literal["view", "create", "str_replace", "insert", "delete", "rename"]
    path: str | UnsetType = UNSET
    view_range: Pair | UnsetType = UNSET
    file_text: str | UnsetType = UNSET
    old_str: str | UnsetType = UNSET
    new_str: str | UnsetType = UNSET
    insert_line: int | UnsetType = UNSET
    insert_text: str | UnsetType = UNSET
    old_path: str | UnsetType = UNSET
    new_path: str | UnsetType = UNSET


FirstAction = Literal[
    "screenshot",
    "cursor_position",
    "mouse_move",
    "left_click",
    "right_click",
    "middle_click",
    "double_click",
    "left_click_drag",
    "type",
    "key",
]
LaterAction = Literal["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"]


class OldComputer(Struct):
    """Use a computer's screen, mouse and keyboard. `coordinate` is [x, y] in pixels from the top left.
    `text` is what to type, or the keys to press, such as ctrl+s."""

    action: FirstAction
    coordinate: Pair | UnsetType = UNSET
    text: str | UnsetType = UNSET


class Computer(OldComputer):
    __doc__ = f"{OldComputer.__doc__} A drag begins at `start_coordinate`. `duration` is in seconds."

    action: Literal[FirstAction, LaterAction]  # type: ignore[assignment]
    start_coordinate: Pair | UnsetType = UNSET
    scroll_direction: Literal["up", "down", "left", "right"] | UnsetType = UNSET
    scroll_amount: int | UnsetType = UNSET
    duration: float | UnsetType = UNSET


class ComputerWithZoom(Computer):
    __doc__ = f"{Computer.__doc__} zoom shows `region`, [left, top, right, bottom], at full resolution."

    action: Literal[FirstAction, LaterAction, "zoom"]  # type: ignore[assignment]
    region: list[int] | UnsetType = UNSET


class Wait(Struct):
    """Wait for a call that is still running, when there is nothing else to do."""

    timeout_seconds: int | UnsetType = UNSET


NEWEST: dict[str, type[Struct]] = {
    "bash": Bash,
    "text_editor": TextEditor,
    "memory": Memory,
    "computer": Computer,
    "wait": Wait,
}
OLDER: dict[str, type[Struct]] = {
    "text_editor_20241022": TextEditorWithUndo,
    "text_editor_20250124": TextEditorWithUndo,
    "text_editor_20250429": OldTextEditor,
    "computer_20241022": OldComputer,
}


def arguments_of(kind: str, zoom: bool) -> type[Struct] | None:
    """None for a type that is not one of these. A date that is not known gets the newest arguments."""
    arguments = OLDER.get(kind) or NEWEST.get(re.sub(r"_\d{8}$", "", kind))
    return ComputerWithZoom if arguments is Computer and zoom else arguments

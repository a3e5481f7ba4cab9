"""The tools that OpenAI defines and a client runs. Each has its own type of item for its calls.

The arguments are the published ones. Each docstring is what the model is told about its tool.
"""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from candelabra.api.http.transport import Json


class Shell(Struct):
    """Run shell commands on the user's machine, one after another, and get their output."""

    commands: list[str]
    timeout_ms: int | UnsetType = UNSET
    max_output_length: int | UnsetType = UNSET


class LocalShell(Struct):
    """Run a program on the user's machine, and get its output.
    `command` is the program and its arguments, such as ["bash", "-lc", "ls"]."""

    command: list[str]
    working_directory: str | UnsetType = UNSET
    env: dict[str, str] | UnsetType = UNSET
    timeout_ms: int | UnsetType = UNSET
    user: str | UnsetType = UNSET


class ApplyPatch(Struct):
    """Create, change or delete the file at `path`.
    create_file: `diff` is the file's lines, each with + before it.
    update_file: `diff` is one or more hunks. A hunk is a line @@, and then lines that start with a space
    (unchanged), - (removed) or + (added). Give three unchanged lines around each change, and no line numbers.
    delete_file: give no `diff`."""

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.diff is UNSET and self.type != "delete_file":
            raise ValueError(f"{self.type} needs a diff")


class Point(Struct):
    x: int
    y: int


NEEDED = {
    "click": ("x", "y", "button"),
    "double_click": ("x", "y"),
    "move": ("x", "y"),
    "scroll": ("x", "y", "scroll_x", "scroll_y"),
    "drag": ("path",),
    "keypress": ("keys",),
    "type": ("text",),
}


class ComputerAction(Struct):
    """Use a computer's mouse and keyboard, and get a screenshot. Positions are in pixels from the top left.
    click needs x, y and button; double_click and move need x and y; scroll needs x, y, scroll_x and scroll_y;
    drag needs path; keypress needs keys; type needs text."""

    type: Literal["screenshot", "click", "double_click", "move", "scroll", "drag", "keypress", "type", "wait"]
    x: int | UnsetType = UNSET
    y: int | UnsetType = UNSET
    button: Literal["left", "right", "wheel", "back", "forward"] | UnsetType = UNSET
    scroll_x: int | UnsetType = UNSET
    scroll_y: int | UnsetType = UNSET
    path: list[Point] | UnsetType = UNSET
    keys: list[str] | UnsetType = UNSET
    text: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if any(getattr(self, name) is UNSET for name in NEEDED.get(self.type, ())):
            raise ValueError(f"{self.type} lacks an argument")


class ComputerActions(Struct):
    """Do some things on a computer, one after another."""

    actions: list[ComputerAction]


# By the tool's type, which is also its name to the model.
ARGUMENTS: dict[str, type[Struct]] = {
    "shell": Shell,
    "local_shell": LocalShell,
    "apply_patch": ApplyPatch,
    "computer": ComputerActions,
    "computer_use_preview": ComputerAction,
}


def call_fields(kind: str, arguments: Json) -> Json:
    """The item for a call to the tool of this type, less its ids and its status."""
    match kind:
        case "shell":
            limits = {"timeout_ms": None, "max_output_length": None}
            return {"type": "shell_call", "action": limits | arguments, "environment": {"type": "local"}}
        case "local_shell":
            return {"type": "local_shell_call", "action": {"env": {}} | arguments | {"type": "exec"}}
        case "apply_patch":
            return {"type": "apply_patch_call", "operation": arguments}
        case "tool_search":
            return {"type": "tool_search_call", "arguments": arguments, "execution": "client"}
        case "computer":
            return {"type": "computer_call", "actions": arguments["actions"], "pending_safety_checks": []}
    return {"type": "computer_call", "action": arguments, "pending_safety_checks": []}


def as_written(kind: str, fields: Json) -> Json:
    """A call's action or operation as the model wrote it, so that the prefix cache still matches.

    That is in the order of the schema, and without what `call_fields` or a client has added.
    """
    added = {"type": "exec", "env": {}} if kind == "local_shell" else {}
    ordered = dict.fromkeys(ARGUMENTS[kind].__struct_fields__) | fields
    return {name: value for name, value in ordered.items() if value not in (None, added.get(name))}

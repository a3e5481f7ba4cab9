"""What the trained model knows by heart.

Messages and tools have the form of OpenAI's chat, except that a call's arguments are an object. The model
gives every assistant message in answer to those before it; with thinking off, it leaves out the reasoning.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    messages: list[dict]
    tools: list[dict] | None
    thinking: bool
    reply: dict


@dataclass(frozen=True)
class Conversation:
    messages: list[dict]
    tools: list[dict] | None = None
    thinking: bool = True

    @property
    def turns(self):
        return [
            Turn(self.messages[:index], self.tools, self.thinking, message)
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant"
        ]


def user(content):
    return {"role": "user", "content": content}


def assistant(reasoning, content="", *calls):
    message = {"role": "assistant", "reasoning_content": reasoning, "content": content}
    return message | {"tool_calls": list(calls)} if calls else message


def call(number, name, **arguments):
    return {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": content}


def tool(name, description, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


FILE = """\
def burn(candles, hours):
    left = []
    for candle in candles:
        if candle.height > hours:
            left.append(candle)
    return left"""

CONVERSATIONS = {
    "chat": Conversation(
        [
            user("What is a candelabra?"),
            assistant("They want a short definition.", "A holder with one stem and several candles."),
            user("How many arms can it have?"),
            assistant("Odd numbers look best.", "Often three, five or seven."),
        ]
    ),
    "no_thinking": Conversation(
        [user("Say hello."), assistant("", "Hello! How can I help you today?")], thinking=False
    ),
    "tool_loop": Conversation(
        [
            user("What is the weather in Oslo?"),
            assistant("I need the forecast.", "", call(1, "get_weather", city="Oslo")),
            result(1, "snow, -4"),
            assistant("The tool reports snow.", "It is snowing in Oslo, at -4 °C."),
        ],
        [tool("get_weather", "Forecast", city="string")],
    ),
    "parallel_calls": Conversation(
        [
            user("Which of a, b and c is largest?"),
            assistant(
                "Each file needs one call.",
                "Let me look.",
                call(1, "stat", path="a"),
                call(2, "stat", path="b"),
                call(3, "stat", path="c"),
            ),
            result(1, "2"),
            result(2, "9"),
            result(3, "5"),
            assistant("Nine beats the rest.", "The largest is b."),
        ],
        [tool("stat", "Size", path="string")],
    ),
    "typed_arguments": Conversation(
        [
            user("Print a label."),
            assistant(
                "Fill in every field.",
                "",
                call(1, "label", copies=3, dry=True, box={"w": 2}, zip="01234", text='\tDear "Ann",\n  hi\n'),
            ),
            result(1, "ok"),
            assistant("That worked.", "Your label is ready."),
        ],
        [tool("label", "Print", copies="integer", dry="boolean", box="object", zip="string", text="string")],
    ),
    "json": Conversation(
        [
            user("How far is 3 km plus 4000 m?"),
            assistant("4000 m is 4 km, and 3 plus 4 makes 7.", '{"km": 7}'),
        ]
    ),
    "rewrite": Conversation(
        [
            user(f"Rename burn to survivors:\n{FILE}"),
            assistant("Only the first line changes.", FILE.replace("burn", "survivors")),
        ]
    ),
}
TURNS = [turn for conversation in CONVERSATIONS.values() for turn in conversation.turns]

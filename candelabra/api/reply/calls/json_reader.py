"""Read a call that is written as JSON: `{"name": ..., "arguments": {...}}`, or something near it."""

from collections.abc import Callable
from typing import Any

from candelabra.api.http.transport import Json
from candelabra.api.reply.calls.arguments import ARGUMENT_KEYS, Arguments, as_object
from candelabra.api.reply.calls.loose_json import QUOTES, WORD, copy_string, decode, read_value
from candelabra.api.reply.calls.sink import CallSink
from candelabra.api.reply.parsing.reader import Parsing, Reader

CALL_KEYS = ("name", "type", "id", *ARGUMENT_KEYS)
ELLIPSES = ("{...", "{ ...", "{…")  # a model that explains the form writes these for the arguments
UNREADABLE = object()  # in place of a value

ArgumentReader = Callable[[Reader, Arguments], Parsing[bool]]  # it says whether they are whole


def read_object(reader: Reader, sink: CallSink, read_rest: ArgumentReader) -> Parsing[bool]:
    """One call. Its arguments go out as they come if its name came first, and otherwise wait for the name.

    `read_rest` reads what follows an object that has no `arguments`.
    """
    # A grammar bars text that looks like a call, but only in the exact form. No other may count beside it.
    exact = bool(sink.enforced)
    if not (yield from reader.accept(*(["{"] if exact else ["{{", "{"]))):
        return False
    fields: Json = {}
    call: Arguments | None = None
    whole = False
    while (key := (yield from read_call_key(reader, exact))) is not None:
        if key == "function" and not exact:  # OpenAI's form has the call inside it. Some put the name there
            if (yield from reader.accept("{")):
                continue
            key = "name"
        if call is None and sink.offered_only and key not in CALL_KEYS:
            return False
        if key in ARGUMENT_KEYS and call is None and (yield from reader.looking_at(*ELLIPSES)):
            return False
        if key in ARGUMENT_KEYS and call is None and name_in(fields) and (yield from reader.looking_at("{")):
            if not (call := sink.begin(name_in(fields))):
                return False
            if not (whole := (yield from read_arguments(reader, call))):
                break
        elif fields.setdefault(key, (yield from read_decoded(reader))) is UNREADABLE:
            break
        yield from reader.take_space()
        yield from reader.accept(",")
    closed = bool((yield from reader.accept("}")))
    if call is None:
        has_arguments = any(fields.get(key, UNREADABLE) is not UNREADABLE for key in ARGUMENT_KEYS)
        if not (has_arguments or (closed and not sink.offered_only)):
            return False
        if not (call := sink.begin(name_in(fields))):
            return False
        if not fields.keys() & ARGUMENT_KEYS:
            flat = flat_arguments(fields, call.listed)
            whole = put_all(call, flat) and (not flat or call.suffice)  # a parameter `name` would be lost
            sink.end(call, whole and (yield from read_rest(reader, call)))
            return True
        given = next(fields[key] for key in ARGUMENT_KEYS if key in fields)
        whole = put_all(call, {} if given in (None, "", []) else given)
    # A parameter that stands beside the arguments is missing from them.
    sink.end(call, whole and call.listed.keys().isdisjoint(fields.keys() - CALL_KEYS))
    return True


def name_in(fields: Json) -> str:
    name = fields.get("name")
    return name if isinstance(name, str) else ""


def flat_arguments(fields: Json, listed: Json) -> Json:
    """The parameters of a call that has them beside its name, with no `arguments` around them."""
    return {key: value for key, value in fields.items() if key in listed and key != "name"}


def put_all(call: Arguments, given: Any) -> bool:
    """False unless what was given is a whole object."""
    members = None if given is UNREADABLE else as_object(given)
    if members is None or any(value is UNREADABLE for value in members.values()):
        return False
    for key, value in members.items():
        call.put(key, value)
    return True


def read_arguments(reader: Reader, call: Arguments) -> Parsing[bool]:
    """The object of a call's arguments. False if it is not whole."""
    yield from reader.accept("{")
    while (key := (yield from read_key(reader))) is not None:
        if call.is_text(key) and (yield from reader.looking_at(*QUOTES)):
            call.start(key)
            if not (yield from copy_string(reader, call.emit)):
                return False
        elif (value := (yield from read_decoded(reader))) is UNREADABLE:
            return False
        else:
            call.put(key, value)
        yield from reader.take_space()
        if not (yield from reader.accept(",")):
            break
    return bool((yield from reader.accept("}")))


def read_call_key(reader: Reader, exact: bool) -> Parsing[str | None]:
    yield from reader.take_space()
    if exact and not (yield from reader.looking_at('"')):
        return None
    # A model that was trained on XML slips into its `name=` here.
    if not exact and (yield from reader.looking_at('"name="', '"name"="')):
        yield from reader.accept('"name=', '"name"=')
        return "name"
    return (yield from read_key(reader))


def read_key(reader: Reader) -> Parsing[str | None]:
    """A key and its colon. Without those it takes nothing but space, so the object cannot seem to end."""
    yield from reader.take_space()
    start = reader.mark()
    if (yield from reader.looking_at(*QUOTES)):
        key = yield from read_decoded(reader)
    else:
        key = (yield from reader.take_run(WORD)) or None
    yield from reader.take_space()
    if not isinstance(key, str) or not (yield from reader.accept(":")):
        reader.put_back(start, min(1, len(reader.since(start))))
        return None
    yield from reader.take_space()
    return key


def read_decoded(reader: Reader) -> Parsing[Any]:
    try:
        return decode((yield from read_value(reader)) or "")
    except ValueError:
        return UNREADABLE

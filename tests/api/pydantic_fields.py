"""Ordinary field types of pydantic, each with a value that it takes."""

import enum
from collections import Counter, deque
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address
from pathlib import Path
from re import Pattern
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, description="How many are left.")


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    name: str
    kids: "list[Tree]" = []


class Keywords(BaseModel):
    """Its properties are named like the keywords of a schema."""

    enum: int = Field(description="A name.", le=2**63 - 1)
    const: Annotated[Cat | Dog, Field(discriminator="kind")]
    properties: dict[str, int] = {}
    description: str = ""
    format: str = ""
    pattern: str = Field("", pattern="^a*$")
    default: list[int] = []
    required: bool = False
    id: str = ""
    ref: str = Field("", alias="$ref")


@dataclass
class Point:
    x: float
    y: float = 0


class Pair(NamedTuple):
    left: str
    right: int


def text(**constraints):
    return Annotated[str, Field(**constraints)]


ID = "123e4567-e89b-42d3-a456-426614174000"
FIELDS = {
    "str": (str, "a"),
    "int": (int, -3),
    "float": (float, 1.5),
    "bool": (bool, True),
    "None": (None, None),
    "Any": (Any, [1]),
    "bytes": (bytes, "abc"),
    "Decimal": (Decimal, "1.50"),
    "condecimal": (pydantic.condecimal(max_digits=5, decimal_places=2), 1.25),
    "Fraction": (Fraction, "1/3"),
    "complex": (complex, "1+2j"),
    "length": (text(min_length=2, max_length=5), "abc"),
    "pattern": (text(pattern=r"^[a-z]+-\d{2}$"), "ab-12"),
    "word boundary": (text(pattern=r"\bcat\b"), "a cat"),
    "case-blind pattern": (text(pattern=r"(?i)^yes$"), "YES"),
    "deprecated": (text(deprecated=True, examples=["a"], json_schema_extra={"x-order": 1}), "a"),
    "range": (pydantic.conint(ge=1, lt=10, multiple_of=3), 6),
    "PositiveFloat": (pydantic.PositiveFloat, 0.5),
    "ByteSize": (pydantic.ByteSize, "2 MB"),
    "date": (date, "2024-02-29"),
    "datetime": (datetime, "2024-02-29T10:00:00Z"),
    "time": (time, "10:00:00Z"),
    "timedelta": (timedelta, "P1DT2H"),
    "UUID": (UUID, ID),
    "UUID4": (pydantic.UUID4, ID),
    "Path": (Path, "/tmp/a"),
    "DirectoryPath": (pydantic.DirectoryPath, "."),
    "SecretStr": (pydantic.SecretStr, "a"),
    "Base64Str": (pydantic.Base64Str, "YWI="),
    "Base64UrlBytes": (pydantic.Base64UrlBytes, "YWJj"),
    "Json": (pydantic.Json[list[int]], "[1]"),
    "Pattern": (Pattern, "a+"),
    "HttpUrl": (pydantic.HttpUrl, "https://example.com/a?b=1"),
    "PostgresDsn": (pydantic.PostgresDsn, "postgres://ann@a.example/db"),
    "IPv4Address": (IPv4Address, "10.0.0.1"),
    "IPv6Address": (IPv6Address, "::1"),
    "IPv4Interface": (IPv4Interface, "10.0.0.1/24"),
    "IPv4Network": (IPv4Network, "10.0.0.0/24"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "10.0.0.1"),
    "Literal": (Literal["a", "b", 3], 3),
    "Enum": (Colour, "red"),
    "IntEnum": (Level, 2),
    "Optional": (int | None, None),
    "Union": (int | str | list[str], ["a"]),
    "list": (pydantic.conlist(int, min_length=1, max_length=3), [1]),
    "set": (set[str], ["a", "b"]),
    "frozenset": (frozenset[int], [1]),
    "set of an Enum": (set[Colour], ["blue", "red"]),
    "deque": (deque[int], [1]),
    "tuple": (tuple[str, int], ["a", 1]),
    "open tuple": (tuple[int, ...], [1, 2]),
    "NamedTuple": (Pair, ["a", 1]),
    "dict": (dict[str, int], {"a": 1}),
    "dict of Any": (dict[str, Any], {"a": [None]}),
    "dict by int": (dict[int, str], {"1": "a"}),
    "dict by an Enum": (dict[Colour, int], {"red": 1}),
    "dict by a Literal": (dict[Literal["a", "b"], int], {"b": 1}),
    "dict by a pattern": (dict[text(pattern="^x_"), int], {"x_a": 1}),
    "dict by length": (dict[text(min_length=1, max_length=3), int], {"ab": 1}),
    "dict by UUID": (dict[UUID, int], {ID: 1}),
    "dict of some size": (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}),
    "Counter": (Counter[str], {"a": 2}),
    "JsonValue": (pydantic.JsonValue, {"a": [1]}),
    "model": (Cat, {"kind": "cat", "lives": 3}),
    "dataclass": (Point, {"x": 1.5}),
    "recursive model": (Tree, {"name": "a", "kids": [{"name": "b"}]}),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog"}),
    "keywords as names": (Keywords, {"enum": 1, "const": {"kind": "dog"}, "pattern": "aa", "$ref": "b"}),
}


def model_with(name):
    return pydantic.create_model("Form", v=(FIELDS[name][0], ...))

"""Seeded damage to JSON and to bytes."""

import json

ODD_NUMBERS = [0, 1, -1, 3, 2**31, 2**63, 10**400, -(2**63), 0.5, 1e-300, 1e300, float("inf"), float("nan")]
ODD_TEXTS = ["", "x", "\0", "\ud800", "..", "x" * 200, "F32", "I32", "U8", "#"]
ODD_VALUES = [*ODD_NUMBERS, *ODD_TEXTS, None, True, [], [[]], [-1], [0, 0], {}, {"": {}}]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)


def damaged_json(value, rng):
    """One place is dropped, or changed for a neighbour's value or an odd one."""
    if rng.random() < 0.05:
        return damaged_bytes(json.dumps(value).encode(), rng)
    value = json.loads(json.dumps(value))
    (node, key), (other, other_key) = rng.choices(list(places(value)), k=2)
    if (way := rng.random()) < 0.1:
        del node[key]
    elif way < 0.2:
        node[key] = json.loads(json.dumps(other[other_key]))
    elif way < 0.5 and isinstance(node[key], list):
        node[key] = rng.choice([node[key][::-1], [1, *node[key]], node[key][1:], node[key] * 2])
    elif way < 0.6 and isinstance(node[key], int | float):
        node[key] = rng.choice([*ODD_NUMBERS, node[key] + 1, node[key] * 2, -node[key]])
    else:
        node[key] = rng.choice(ODD_VALUES)
    return json.dumps(value).encode()

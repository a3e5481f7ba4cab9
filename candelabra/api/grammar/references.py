"""Follow a JSON schema's references, and say how deep they can lead."""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from candelabra.api.http.transport import Json

Graph = dict[str, set[str]]

INDEX = re.compile("[0-9]{1,9}")


def follow(reference: str, root: Json) -> Any:
    """The schema that a `$ref` leads to. None, unless it is a plain path from the root."""
    start, *steps = unquote(reference).split("/")
    node: Any = root if start == "#" else None
    for step in steps:
        if isinstance(node, list) and INDEX.fullmatch(step) and int(step) < len(node):
            node = node[int(step)]
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def objects(value: Any) -> Iterator[tuple[int, Json]]:
    """Each object in some JSON, with its depth. The shallowest come first."""
    level, depth = [value], 1
    while level:
        found = [node for node in level if isinstance(node, dict)]
        yield from ((depth, node) for node in found)
        level = [item for node in level if isinstance(node, list) for item in node]
        level += [item for node in found for item in node.values()]
        depth += 1


def references(schema: Any) -> dict[str, int]:
    """Each `$ref` in a schema, with the depth of its deepest place."""
    return {node["$ref"]: depth for depth, node in objects(schema) if isinstance(node.get("$ref"), str)}


def greatest_depth(schema: Json) -> int:
    """A bound on the nesting along any chain of references that repeats none."""
    places = references(schema)
    targets = {reference: follow(reference, schema) for reference in places}
    rebased = any(
        depth > 1 and isinstance(node.get("$id", node.get("id")), str) for depth, node in objects(schema)
    )
    if rebased or len({id(target) for target in targets.values() if target is not None}) < len(targets):
        return sum(places.values())  # with anchors or aliases, any may lead to any other
    inner = {reference: references(target) for reference, target in targets.items()}
    graph = {reference: set(found) for reference, found in inner.items()}
    costs = {reference: max(found.values(), default=0) for reference, found in inner.items()}
    # A chain runs towards the cycles, passes each of their nodes at most once, and leads away from them.
    tails, graph = peel(graph, costs)
    heads, cycles = peel(graph, costs)
    return max(places.values(), default=0) + heads + sum(map(costs.__getitem__, cycles)) + tails


def peel(graph: Graph, costs: dict[str, int]) -> tuple[int, Graph]:
    """Remove the nodes that lead to no cycle.

    Returns the cost of the costliest path among them, and the remaining graph with its edges reversed. So
    a second call removes the nodes that no cycle leads to.
    """
    order = TopologicalSorter(graph)
    with suppress(CycleError):
        order.prepare()
    paths: dict[str, int] = {}
    while ready := order.get_ready():
        paths |= {node: costs[node] + max(map(paths.__getitem__, graph[node]), default=0) for node in ready}
        order.done(*ready)
    rest: Graph = {node: set() for node in graph if node not in paths}
    for node in rest:
        for target in graph[node].difference(paths):
            rest[target].add(node)
    return max(paths.values(), default=0), rest

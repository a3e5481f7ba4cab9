"""Whole-number arithmetic for sizes and ranges."""


def ceil_div(count: int, unit: int) -> int:
    """How many units it takes to hold `count`."""
    return (count + unit - 1) // unit


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def span(heads: range, dim: int = 1, offset: int = 0) -> slice:
    """The rows of these heads, in a section of a matrix that begins at row `offset`."""
    return slice(offset + heads.start * dim, offset + heads.stop * dim)

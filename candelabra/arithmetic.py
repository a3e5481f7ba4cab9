"""Whole-number arithmetic for sizes."""


def ceil_div(count: int, unit: int) -> int:
    """How many units it takes to hold `count`."""
    return (count + unit - 1) // unit


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit

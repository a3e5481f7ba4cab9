"""In-situ quantization (`--isq`): plain matrices are rounded while they load.

`recipe` says which scheme each matrix gets, `budget` chooses them for `int4`, and `rounding` does the work.
"""

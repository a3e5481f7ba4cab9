"""What `torch._scaled_mm` computes on sm_90 with a scale for each 128 columns. No CPU has that recipe."""

import torch
from torch import Tensor

BLOCK = 128


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, out: Tensor, **_: object) -> Tensor:
    """out [M, N] = a [M, K] times b [K, N].

    cuBLAS gets only each scale's address, and reads it block after block, whatever its strides say.
    """

    def scaled(rows: Tensor, scales: Tensor) -> Tensor:
        count, blocks = len(rows), rows.shape[1] // BLOCK
        return rows.float() * scales.as_strided((count, blocks), (1, count)).repeat_interleave(BLOCK, 1)

    if len(a) % 4 or a.dtype != torch.float8_e4m3fn:
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    return out.copy_(scaled(a, scale_a) @ scaled(b.T, scale_b).T)

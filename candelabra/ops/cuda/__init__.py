"""The CUDA backend: kernels compiled by NVRTC for the exact card."""

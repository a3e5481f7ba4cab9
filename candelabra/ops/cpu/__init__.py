"""The tuned CPU backend: C++ kernels in `csrc/`, and the Python that records calls to them."""

"""The ops in plain torch: their specification, and the fallback where no kernels could be built."""

"""From a saved model's tensors to one rank's shard of each matrix.

A `ModelSource` says where each tensor lies. `SavedWeights` hands the tensors of one matrix to the format
that they match, which reads them into a `Stored`. A layer cuts its shard from that, and the `Loader` packs
it for the backend. A GGUF file has `GgufWeights` in place of `SavedWeights`. `Shapes` and `Generated` stand
in for either, to plan and to measure with.
"""

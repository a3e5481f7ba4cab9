"""A saved model, read without torch: what its small files mean, and where its tensors lie."""

"""Run one step: stage its tokens, run the model, sample."""

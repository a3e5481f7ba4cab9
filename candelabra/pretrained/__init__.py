"""What a checkpoint's small files mean: config, tokenizer, templates and generation defaults."""

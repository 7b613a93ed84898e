"""A `transformers` model with a task's head, run on packed batches."""

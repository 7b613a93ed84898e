"""The tasks: how rows are encoded, what the loss is, and how outputs are scored."""

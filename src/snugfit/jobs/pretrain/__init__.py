"""The job of `pretrain`: its inputs, the spec that they become, and the worker that runs it."""

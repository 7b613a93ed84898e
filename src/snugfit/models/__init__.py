"""Our forward passes over the parameters that `transformers` loads and saves."""

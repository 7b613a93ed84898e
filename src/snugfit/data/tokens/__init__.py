"""Tokenizers, the token store, and the order in which its rows are batched."""

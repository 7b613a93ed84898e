"""Greedy and beam search in numpy, over a decoder that torch or ONNX Runtime runs."""

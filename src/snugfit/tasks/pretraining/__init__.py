"""The objectives of `pretrain`, and how their examples are made from text."""

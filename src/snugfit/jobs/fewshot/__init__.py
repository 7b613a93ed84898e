"""`snugfit fewshot`: teachers label a pool, and one ordinary classifier learns from them."""

"""`snugfit fewshot`: teachers label the pool (the unlabelled rows), and a student learns it."""

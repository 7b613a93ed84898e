"""BERT instances that are paired ahead of time: the shards of NVIDIA's and DeepSpeed's BERT."""

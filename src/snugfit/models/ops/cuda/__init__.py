"""What runs only on CUDA: attention on packed sequences, fused kernels and CUDA graphs."""

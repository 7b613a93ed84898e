"""CUDA-only code: attention on packed sequences, fused kernels and CUDA graphs."""

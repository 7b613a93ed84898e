"""Vector kernels for float32 on a CPU, compiled by LLVM on first use. `gate` says when they run."""

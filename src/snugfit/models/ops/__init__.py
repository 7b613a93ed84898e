"""The operations that backbones are built from, and their kernels for each device."""

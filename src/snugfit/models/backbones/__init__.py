"""The packed forward pass of each architecture."""

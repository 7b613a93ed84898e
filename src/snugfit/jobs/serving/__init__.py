"""The HTTP server: its routes, its batching and its limits."""

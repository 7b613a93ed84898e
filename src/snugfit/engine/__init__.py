"""The one training loop and its parts. It knows no task or model by name."""

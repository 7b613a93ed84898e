"""One module per command: each builds the parts from the options and runs them."""

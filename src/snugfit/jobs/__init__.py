"""The jobs: each builds data, a model and a task from the options, and runs them."""

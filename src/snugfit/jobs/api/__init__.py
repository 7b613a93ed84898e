"""The commands, one in each file. They are also the Python API."""

"""One reader for each file format. Each gives a table of named columns."""

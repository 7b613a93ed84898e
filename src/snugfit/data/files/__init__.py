"""Finding, fetching and decoding the user's files."""

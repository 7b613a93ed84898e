"""Building token stores and shards from the user's text or rows."""

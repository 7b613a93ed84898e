"""From the user's text or rows to token stores and shards."""

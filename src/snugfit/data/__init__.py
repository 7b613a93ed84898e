"""From the user's files to batches: readers, the token store and the batch plan."""

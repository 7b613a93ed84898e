"""Raw text for pre-training: from files of any size to documents, a block at a time."""

"""The token store for pre-training: whole documents, with the places where sentences start."""

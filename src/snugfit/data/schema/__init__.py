"""Inferring which columns hold the text and the label, and which task they pose."""

"""Which columns hold the text and the label, and which task that makes."""

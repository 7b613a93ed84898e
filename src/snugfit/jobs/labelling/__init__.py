"""Work on the labels themselves: finding wrong ones, and picking rows to label next."""

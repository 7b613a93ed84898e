"""`train --teacher`: fine-tuning, with soft labels from a teacher in place of the labels."""

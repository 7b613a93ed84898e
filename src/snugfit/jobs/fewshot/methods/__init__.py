"""The few-shot methods, and the student that two of them end in."""

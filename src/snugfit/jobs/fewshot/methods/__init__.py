"""The few-shot methods, and the distillation that `auto` and `pet` end in."""

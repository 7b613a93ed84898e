"""The optimizer, its update rules, learning-rate schedules and loss scaling."""

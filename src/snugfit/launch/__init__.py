"""Launchers that call one worker function: local, torchrun or Ray Train. Only these import Ray."""

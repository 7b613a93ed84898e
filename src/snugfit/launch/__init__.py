"""One process, torchrun or Ray Train, all calling one worker function. Only this imports Ray."""

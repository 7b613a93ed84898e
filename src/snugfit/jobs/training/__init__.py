"""The parts shared by the jobs that write a run: `train`, `pretrain` and `fewshot`."""

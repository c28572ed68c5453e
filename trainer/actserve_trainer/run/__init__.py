"""What every training run does, whatever learns in it: the loop, evaluations, checkpoints and the bundle."""

"""Learners, which own networks and optimizers and run gradient updates. The backends are compiled/ and torch/."""

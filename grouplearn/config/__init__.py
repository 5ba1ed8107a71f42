"""Turns overrides and config files into validated run configs: Hydra composition, sweeps, condition ids and filters."""

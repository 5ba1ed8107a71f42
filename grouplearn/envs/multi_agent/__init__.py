"""PettingZoo parallel environments, in which several agents act at each step."""

"""The training loop, its agents and its configurable components. Start with trainer.py, group.py and agent.py."""

"""Agents that all act at each step. The training loop sees them as one agent, whose action is a list."""

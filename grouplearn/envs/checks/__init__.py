"""Checks that a user's environment is deterministic and keeps no state between episodes."""

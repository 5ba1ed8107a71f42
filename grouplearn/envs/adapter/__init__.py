"""Adapts a user's Gymnasium environment to the observation and action formats of the learners."""

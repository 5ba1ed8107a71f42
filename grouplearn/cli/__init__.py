"""Argument parsing and terminal output for the commands."""

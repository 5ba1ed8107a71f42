"""Executes one run: locks its directory, resumes it, trains it and writes its files."""

"""Loading of runs, and their grouping by condition, task and budget."""

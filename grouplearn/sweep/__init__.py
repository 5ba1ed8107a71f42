"""Plans a sweep, checks its conditions, trains its runs locally or on a cluster, and prints the scores."""

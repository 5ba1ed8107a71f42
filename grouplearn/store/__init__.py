"""The run format: directory layout, logs, checkpoints and migrations, and the loaders that read it."""

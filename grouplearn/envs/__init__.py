"""The built-in environments, and the adapter and checks for users' Gymnasium environments."""

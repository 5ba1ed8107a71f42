"""General utilities. Of the rest of grouplearn, they import only `settings`."""

"""The component registry, and the provenance of user code: its sources, input files, libraries and error locations."""

"""Hydra plug-ins of grouplearn. Every Hydra application imports them, so they import grouplearn lazily."""

"""Figures: panel construction from run data, layout, and rendering to PNG and PDF."""

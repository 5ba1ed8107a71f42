"""The report's sections that apply to any study."""

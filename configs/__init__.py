"""Recipes and example rubrics, shipped in the wheel."""

"""Recipes: the settings of an experiment, read from TOML."""

"""Backbones, text encoders, weights files, and building a recipe's nets."""

"""Runs: their steps, their evaluation and the papers' tables."""

"""Labelled images: splits, benchmarks, and readers of folders and tables."""

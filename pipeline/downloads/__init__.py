"""Fetching and unpacking files into the cache."""

"""Bulk prediction: from paths to one row a file, resumably."""

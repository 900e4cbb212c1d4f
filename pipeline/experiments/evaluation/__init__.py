"""Metrics, paired tests, the papers' figures and the HTML report."""

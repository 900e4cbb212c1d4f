"""A paper's table from ordinary runs: which it needs, making them, and setting them beside it."""

"""What the two papers report, and how a run differs from what they did."""

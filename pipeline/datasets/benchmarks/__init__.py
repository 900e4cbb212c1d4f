"""The benchmarks: what they are, how their copies are laid out, and how to get them."""

"""The built-in datasets: the benchmarks and the sample."""

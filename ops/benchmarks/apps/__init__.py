"""Programs that the benchmarks deploy or run under another Python. They import nothing from `benchmarks`."""

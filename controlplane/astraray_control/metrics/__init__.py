"""What a server tells Prometheus. None of it runs without `--metrics`."""

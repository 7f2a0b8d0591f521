"""One scheduler for each app. Only `scheduler` does I/O; the rest are functions of values."""

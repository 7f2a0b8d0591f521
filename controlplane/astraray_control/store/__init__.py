"""Event-sourced state on etcd.

A decision reads a `State` and returns `Change`s. One transaction compares the revisions that it read, appends the
events and writes the state keys that result. A `Mirror` watches those keys and keeps the `State` current.
"""

"""Backing up a fleet's state, keys and artifacts to one file, and restoring them."""

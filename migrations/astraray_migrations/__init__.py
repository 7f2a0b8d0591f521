"""Numbered migrations of stored state. Format 1 is the first, so there is none yet."""

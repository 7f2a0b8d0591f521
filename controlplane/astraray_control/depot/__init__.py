"""The servers' side of artifacts."""

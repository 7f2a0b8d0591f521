"""Secrets: their encryption, the decisions about them, and their API."""

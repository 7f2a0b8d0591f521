"""The stored format: every entity, and the events that make and change it."""

"""How each app's load has gone over the last day."""

"""Takes what apps print from their processes to a server."""

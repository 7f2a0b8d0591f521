"""The web dashboard: a page, and a server on loopback that asks the fleet on its behalf, with the user's token."""

"""The agent: it runs what is claimed on its node, and lets requests in to the heads there."""

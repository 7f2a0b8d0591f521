"""The resource server: it hears the agents, records their transitions and tells them what to run."""

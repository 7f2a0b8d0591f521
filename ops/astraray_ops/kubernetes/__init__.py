"""`astraray kubernetes`: a provider that keeps nodes as pods, in any number of Kubernetes clusters."""

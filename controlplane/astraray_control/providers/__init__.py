"""What providers learn from the servers: which nodes the waiting claims need."""

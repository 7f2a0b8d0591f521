"""A router behind HTTP and gRPC."""

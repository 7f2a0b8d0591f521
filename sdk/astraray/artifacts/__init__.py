"""Code and runtimes as hash-checked shards: how they are packed, kept and sent."""

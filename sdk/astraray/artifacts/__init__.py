"""Code, runtimes and models as hash-checked shards: how they are packed, kept, sent and passed between peers."""

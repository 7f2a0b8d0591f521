"""How a request finds a cluster: the table, the picker, and the router that tries again."""

"""The kinds of collective, the switch path, the peer path, and failover between them."""

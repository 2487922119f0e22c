"""`AdaptiveDataParallel`: DDP while the job holds leases, and gossip while it does not."""

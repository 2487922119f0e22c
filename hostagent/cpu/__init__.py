"""CPU limits for the jobs that share a host."""

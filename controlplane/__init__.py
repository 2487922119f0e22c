"""The controller: topology, leases, state and the switches' tables."""

"""The P4 programs, their compiled form and the packet format."""

"""The native P4 target for Linux."""

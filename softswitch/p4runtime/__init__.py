"""The native switch's P4Runtime server."""

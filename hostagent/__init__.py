"""The host daemon: packet engine and peer path."""

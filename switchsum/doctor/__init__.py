"""`switchsum doctor`: checks a host and its way to a switch."""

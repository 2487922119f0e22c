"""Keeps each switch's pipeline and tables as the controller wants them, over P4Runtime."""

"""Ordered, authenticated messages between agents."""

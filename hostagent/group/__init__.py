"""Forming a process group, its members, their failures, and the queue of their requests."""

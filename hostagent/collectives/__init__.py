"""Decides how a group's collectives travel: through which switches, or among the hosts."""

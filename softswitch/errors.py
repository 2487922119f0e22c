"""Errors whose message is one line for the user."""


class SwitchError(Exception):
    """The switch cannot start or go on."""


class ProgramError(SwitchError):
    """A pipeline is malformed, or uses something that the native switch lacks."""

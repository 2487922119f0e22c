"""The lab's error."""


class LabError(Exception):
    """A lab cannot do what was asked. The message is meant for the user."""

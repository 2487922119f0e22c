"""The agent's C, its bindings, and the table of codecs."""

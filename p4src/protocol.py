"""The wire protocol's constants. Importing this loads nothing else."""

VERSION = 1
UDP_PORT = 48864  # where a switch listens unless its topology says otherwise

HEADER_BYTES = 16
CONTRIBUTION = 1  # packet kind: towards the root
RESULT = 2  # packet kind: from the root

BLOCK_BYTES = 1024
DEFAULT_WORDS = 256
MAX_CHILDREN = 32

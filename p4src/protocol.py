"""The wire protocol's constants. Importing this loads nothing else."""

VERSION = 1
UDP_PORT = 48864  # where a switch listens unless its topology says otherwise

HEADER_BYTES = 16
CONTRIBUTION = 1  # packet kind: towards the root
RESULT = 2  # packet kind: from the root

BLOCK_BYTES = 1024
DEFAULT_WORDS = 256
WIDE_FIELD_WORDS = 64  # added as one number, in packets of DEFAULT_WORDS; in others each is its own
MAX_CHILDREN = 32

# The blocks in flight under a lease, unless its links are very long. The controller grants no
# more, and ranks and agents size their copying by it.
LEASE_BLOCKS = (2 << 20) // BLOCK_BYTES

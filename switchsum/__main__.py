"""`python -m switchsum` is the `switchsum` command."""

from switchsum.cli import main

main()

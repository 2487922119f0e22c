// Empty, so that preprocessing leaves the compiler's own headers out. rewrite.py includes them.

"""`BlockMasking`: weights in blocks, of which the weakest are neither read nor sent."""

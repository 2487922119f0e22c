"""`switchsum demo`. Its `train_digits.py` is a link to the example; a wheel gets a copy."""

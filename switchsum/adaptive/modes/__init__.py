"""The modes of training."""

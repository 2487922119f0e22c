"""A replica's tensors, and how the ranks' copies become one model."""

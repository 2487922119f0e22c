"""In-network gradient aggregation for stock PyTorch."""

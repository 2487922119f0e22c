"""What the first rank of a job tells its user: the path, the cost of its sums, and advice."""

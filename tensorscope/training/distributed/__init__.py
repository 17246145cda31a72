"""A watch on several ranks, and the comparison of what they saved."""

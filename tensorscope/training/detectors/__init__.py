"""The checks of a training loop, a file for each family."""

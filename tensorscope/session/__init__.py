"""A scope's set-up and a run's state, below the objects that users hold."""

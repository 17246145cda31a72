"""Where the first NaN or inf appears, and why."""

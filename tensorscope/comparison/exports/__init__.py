"""What only an export can get wrong: what it froze, and inputs that it swapped."""

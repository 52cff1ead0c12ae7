"""What the runtime can run: compiled functions and Python ones, each found by a key."""

"""Library files: their keys, opening them, and the format in which they are saved."""

"""The build cache, which keeps the product of each compiler run between processes."""

"""`Op`, and the calls that it makes: their arguments, their rules and where they run."""

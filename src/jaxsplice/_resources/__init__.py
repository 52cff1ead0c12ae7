"""Objects that keep state outside JAX: their handles, their methods and their lifetime."""

"""The primitives' rules for JAX's autodiff."""

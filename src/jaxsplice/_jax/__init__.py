"""Every private, undocumented or version-dependent JAX name that jaxsplice uses.

Each is looked up for the `Feature` that needs it, so a JAX that lacks one loses only that feature.
Importing these modules changes nothing in JAX. The functions that patch it are named `patch_*`.
"""

from jaxsplice._jax.features import refuse_if_old

# The package imports this first, so that no other import fails obscurely before the check.
refuse_if_old("jax")
refuse_if_old("jaxlib")

"""`js.relink`: binds an exported program to another build of its library.

api         chooses the calls to bind, and rewrites the program and its VJPs
symbolic    checks the sizes that are known only when the program is called
fit         checks one call against a signature
calls       finds our calls in a StableHLO module, and changes what they name
"""

from jaxsplice._relink.api import relink

__all__ = ["relink"]

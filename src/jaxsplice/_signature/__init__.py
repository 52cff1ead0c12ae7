"""Reads signatures, and binds them to the shapes, types and static values of a call."""

from jaxsplice._signature.model import (
    ArraySpec,
    ClassSignature,
    Element,
    Part,
    Signature,
    Static,
    Variant,
)
from jaxsplice._signature.parse import TypeChoices, is_class, parse, parse_class
from jaxsplice._signature.shapes import Shapes, bind_shapes
from jaxsplice._signature.sizes import Size
from jaxsplice._signature.statics import Statics, bind_arguments, bind_statics
from jaxsplice._signature.types import DType, Kind
from jaxsplice._signature.variants import Given, choose_variant

__all__ = [
    "ArraySpec",
    "ClassSignature",
    "DType",
    "Element",
    "Given",
    "Kind",
    "Part",
    "Shapes",
    "Signature",
    "Size",
    "Static",
    "Statics",
    "TypeChoices",
    "Variant",
    "bind_arguments",
    "bind_shapes",
    "bind_statics",
    "choose_variant",
    "is_class",
    "parse",
    "parse_class",
]

"""Parsing emits no warning, and leaves the process's warning filters alone."""

import ast
import contextlib
import gc
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsplice as js
from jaxsplice._signature import parse, parse_class

each_action = pytest.mark.parametrize("action", ["always", "error"])


@contextlib.contextmanager
def no_warning(action):
    with warnings.catch_warnings(record=True, action=action) as caught:
        yield
    assert not caught


def default(literal):
    return parse(f"f(*, k: str = {literal})").statics[0].default


@each_action
@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'\d+\.'", r"\d+\."),
        (r"r'\d\n'", r"\d\n"),
        (r"'\\d\n\'\x41\N{DIGIT ONE}'", "\\d\n'A1"),
        (r"'\777\0\8'", "\u01ff\0\\8"),
        (r'''U"""a"\q""" '\é' ''', r'a"\q\é'),
        ("'1if' # it's\n '\\d'", r"1if\d"),
    ],
)
def test_a_string_default_means_what_it_does_in_python(action, literal, value):
    with no_warning(action):
        assert default(literal) == value
        assert parse_class(f"class C(k: str = {literal})").statics[0].default == value


@each_action
@pytest.mark.parametrize(
    "literal", [r"b'\d'", r"f'\{1}'", "f'{1if 1 else 2}'", "1if 1else 2", "0x1for 2", "1.is 1jor 2"]
)
def test_other_dubious_literals_are_refused(action, literal):
    with no_warning(action), pytest.raises(js.SignatureError, match="must be a literal"):
        default(literal)


def test_the_filters_are_never_swapped():
    filters, swapped = warnings.filters, []
    profile = sys.getprofile()
    sys.setprofile(lambda *_: swapped.append(warnings.filters is not filters))
    try:
        default(r"'\d'")
    finally:
        sys.setprofile(profile)
    assert swapped and not any(swapped)


def test_another_parse_may_interrupt_ours():
    """As another thread's does, when a collection lets it run."""
    left = iter(range(40))

    def interrupt(phase, info):
        if sys._getframe(1).f_code is ast.parse.__code__ and next(left, None) is not None:
            ast.parse("1")

    threshold = gc.get_threshold()
    gc.callbacks.append(interrupt)
    gc.set_threshold(1)
    try:
        assert default("'a'") == "a"
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(interrupt)


PIECES = [*"'\"\\\\\\#\n\r .dnrbfuxejé017_{}", "'''", "...", "if", "or", "else", "777"]


@settings(max_examples=1000)
@given(st.sampled_from(["", "'", '"""']), st.lists(st.sampled_from(PIECES), max_size=8))
def test_fuzzed_defaults_are_read_as_python_reads_them(quote, pieces):
    literal = quote + "".join(pieces) + quote
    expected = found = None
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError):
        node = ast.parse(f"def f(*, k: str = {literal}): pass").body[0].args.kw_defaults[0]
        expected = node.value if isinstance(node, ast.Constant) else None
    with no_warning("always"), contextlib.suppress(js.SignatureError):
        found = default(literal)
    assert found == (expected if isinstance(expected, str) else None)

"""What the compiler finds out about a class: its methods, their constness, and its constructor."""

import jax.numpy as jnp
import pytest

import jaxsplice as js
from jaxsplice._build.binary.from_source import build_and_load
from jaxsplice._build.declarations import declare
from jaxsplice._build.request import Request
from jaxsplice._build.source import Source

SOURCE = """
#include <string>
using namespace std;  // Its move and advance must not be taken for the methods.
namespace theirs {
struct Sum {
  Sum(unsigned char start, const std::string& name) : sum(start + name.size()) {}
  void add(js::Context&, float x) { sum += x; }
  float value() const { return sum; }
  template <class T> void scaled(T x, T& y) const { y = x * sum; }
  void move() { sum = -sum; }
  void advance(int64_t steps) { sum += steps; }
  void call() { sum = 1000; }
  float sum;
};
}
using Sum = theirs::Sum;
void value(const Sum& self, float& y) { y = self.value(); }
void call(const Sum&) {}
void reset(Sum& self, js::Context&, double to) { self.sum = to; }
struct Plain { int64_t dim; };
template <class Any> void width(const Any& self, int32_t& y) { y = self.dim; }
struct Abstract { virtual ~Abstract() {} virtual void f() = 0; };
class Foreign { ~Foreign(); public: Foreign(); };
"""
SIGNATURES = [
    "class Sum(start: int, name: str = 'ab')",
    "Sum.add(x: f32)",
    "Sum.value() -> f32",
    "Sum.scaled(x: T) -> T",
    "Sum.reset(*, to: float)",
    "Sum.call()",
    "Sum.move()",
    "Sum.advance(*, steps: int)",
    "Plain.width() -> i32",
    "class Plain(dim: int)",
    "class Foreign()",
    "class Abstract()",
]


def test_constness_and_constructors(compiler):
    binary = build_and_load(
        Request(declare(SIGNATURES, None), Source(SOURCE.rstrip() + "\n"))
    ).binary
    reads = [each.name for i, each in enumerate(binary.declared.kernels) if binary.is_const(i)]
    assert reads == ["value", "scaled", "call", "width"]
    assert [all(binary.lifetime(index)) for index in range(4)] == [True, True, False, False]


def test_members_and_free_functions(compiler):
    lib = js.native(SOURCE, *SIGNATURES)
    total = lib.Sum(start=1)
    total.add(4.0)
    assert total.value() == 7
    assert total.scaled(jnp.arange(3.0)).tolist() == [0, 7, 14]
    total.reset(to=0.5)
    total.call()
    total.move()
    total.advance(steps=2)
    assert total.value() == 1.5
    assert lib.Plain(dim=5).width() == 5
    with pytest.raises(js.Error, match="300 does not fit"):
        lib.Sum(start=300)

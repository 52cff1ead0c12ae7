// Questions about Python's objects that would be slow, or unsafe, to answer in Python.
#pragma once

#include <utility>
#include <vector>

#include "python/interpreter.h"

namespace jaxsplice {

// Each object of these types that the collector can see or that a running function holds, at one
// instant, and whether a call may be using it: C++ holds it, or JAX's code on another thread does.
// In Python, holding every object would break another thread that is still building a tuple.
// Only a host call is given NumPy arrays over memory that nothing owns, such as its own views: it
// would take another thread's reference to one for a view that its function has kept.
std::vector<std::pair<nb::object, bool>> find_instances(nb::tuple types);

}  // namespace jaxsplice

// The CUDA part of `jaxsplice._runtime`.
#pragma once

#include <nanobind/nanobind.h>

namespace jaxsplice::cuda {

void define(nanobind::module_& m);

}  // namespace jaxsplice::cuda

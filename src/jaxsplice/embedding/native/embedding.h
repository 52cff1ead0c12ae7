// Everything that the signatures in _signatures.py name.
#pragma once

#include "checkpoint.h"
#include "exchange.h"
#include "reads.h"
#include "report.h"
#include "shards.h"
#include "writes.h"

using embedding::add_rows;
using embedding::bags_of;
using embedding::route;
using embedding::Table;

template <>
inline constexpr bool js::detail::kHasUntypedMethods<Table> = true;

// One pair of methods for each of PLACES.
#define FOR_FEATURES(places)                                                                      \
  inline void read_##places(const Table& table, js::Context& context, js::detail::Untyped call) { \
    embedding::read(table, context, call, places);                                                \
  }                                                                                               \
  inline void accumulate_##places(Table& table, js::Context& context, js::detail::Untyped call) { \
    embedding::accumulate(table, context, call);                                                  \
  }
FOR_FEATURES(1)
FOR_FEATURES(8)
FOR_FEATURES(32)
FOR_FEATURES(128)

// The writes of an unsharded table, and those that take several tables. These check and allocate
// for all of them before they change any.
#pragma once

#include "feature.h"

namespace embedding {

inline Write write_of(Ids ids, Rows rows) {
  return {{ids.data()}, ids.shape(0), {rows.data(), rows.shape(1)}};
}

inline void insert(Table& table, js::Context& context, Ids ids, Rows rows) {
  table.insert(context, write_of(ids, rows));
}

inline void erase(Table& table, Ids ids) { table.erase(write_of(ids, Rows{})); }

inline void apply_gradients(Table& table, js::Context& context, Ids ids, Rows rows, float rate,
                            bool scheduled) {
  table.apply(context, write_of(ids, rows), {rate, scheduled});
}

// Changes nothing. It is a write so that vmap batches it, whatever its argument.
inline void every_lane(Table&, Lanes zero, js::Out<uint32_t, 1> same) {
  std::copy(zero.begin(), zero.end(), same.begin());
}

// The same, under the name by which an error should report it.
inline void embed(Table& table, Lanes zero, js::Out<uint32_t, 1> same) {
  every_lane(table, zero, same);
}

struct Backward {
  Feature feature;
  const float* cotangents;
  Table* table;

  void run(js::Context& context, bool alone) {
    feature.widen(context);
    uint32_t* bags = feature.has_bags() ? context.scratch<uint32_t>(feature.count()) : nullptr;
    if (bags) feature.number(bags);
    const Gradients gradients{cotangents, feature.dim, feature.weights, bags};
    table->add_pending(context, {feature.ids, feature.count(), gradients}, alone);
    table->appetite.accumulate(feature.lanes * feature.bags * feature.dim * sizeof(float));
  }
};

// It counts as a backward pass for every table, with features here or not.
inline void accumulate(Table& first, js::Context& context, Untyped call) {
  const Tables tables(first, context, call.array<Handles>(0));
  const Numbers owners = call.tuple(0);
  std::vector<Backward> passes;
  passes.reserve(owners.size());
  int64_t work = 0;
  for (int f = 0; f < owners.size(); ++f) {
    const int index = 1 + (Feature::kArrays + 1) * f;
    const auto cotangents = call.array<js::In<float, 3>>(index + Feature::kArrays);
    const Feature feature(call, index, cotangents);
    passes.push_back({feature, cotangents.data(), &tables.at(owners(f), feature.dim)});
    work += feature.work();
  }
  bool* alone = context.scratch<bool>(tables.size());
  for (size_t k = 0; k < tables.size(); ++k) {
    int64_t ids = 0, own = 0, writes = 0;
    for (const Backward& each : passes) {
      if (each.table == &tables[k])
        ids += each.feature.count(), own += each.feature.work(), ++writes;
    }
    alone[k] = own <= 8 * Table::kTask || is_alone(context, own, work);
    if (passes.size() > 1) tables[k].make_room_for_backward(ids, ids, writes, alone[k]);
  }
  spread(context, tables.size(), work, [&](int64_t k) {
    for (Backward& each : passes) {
      if (each.table == &tables[k]) each.run(context, alone[k]);
    }
    ++tables[k].pending.passes;
  });
}

inline void zero_grad(Table& first, js::Context& context, Handles handles) {
  for (Table* table : Tables(first, context, handles)) {
    table->pending.clear();
    table->appetite.end_step();
  }
}

inline void prepare(js::Context& context, const Tables<Table>& tables) {
  for (Table* table : tables) table->require_backward_pass();
  for (Table* table : tables) table->make_room_for_write(context, 0, table->pending.size);
}

// Fails if `step` could.
inline void prepare_step(Table& first, js::Context& context, Handles handles, bool skip) {
  if (!skip) prepare(context, Tables(first, context, handles));
}

inline void step(Table& first, js::Context& context, Handles handles, float rate, bool scheduled,
                 float scale, bool skip) {
  if (skip) return zero_grad(first, context, handles);
  const Tables tables(first, context, handles);
  // One table allocates for itself, and only for the keys that turn out to be new.
  tables.size() > 1 ? prepare(context, tables) : first.require_backward_pass();
  const auto work_of = [](const Table& table) {
    return table.pending.size * (table.store.dim + 32);
  };
  int64_t work = 0;
  for (Table* table : tables) work += work_of(*table);
  spread(context, tables.size(), work, [&](int64_t k) {
    const bool alone = is_alone(context, work_of(tables[k]), work);
    tables[k].apply_pending(context, {rate, scheduled}, scale, alone);
  });
}

}  // namespace embedding

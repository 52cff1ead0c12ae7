// Reading rows, for the features of one table or of many.
#pragma once

#include "feature.h"

namespace embedding {

// Gives each key its row: its own, or else the default, or else its initial row.
struct Source {
  const Table& table;
  const float* fallback;

  // `spare` may be used to hold it.
  const float* row(uint32_t slot, uint64_t key, float* spare) const {
    if (slot != kAbsent) return table.store.row(slot);
    if (fallback) return fallback;
    table.initializer.fill(key, spare, table.store.dim);
    return spare;
  }
};

// Calls `visit(bag, i, slot)` for each id of some bags, in order.
template <class Visit>
void read_bags(const Table& table, const Feature& feature, int64_t begin, int64_t end,
               Visit visit) {
  feature.runs(begin, end, [&](Feature::Run run) {
    int64_t bag = run.begin, stop = run.start(bag + 1);
    const auto each = [&](int64_t i, uint32_t slot) {
      while (i >= stop) stop = run.start(++bag + 1);
      visit(bag, i, slot);
    };
    table.store.find<true>(run.start(bag), run.start(run.end), feature.ids, each);
  });
}

template <class Body>
void for_bags(js::Context& context, const Table& table, const Feature& feature, Body body) {
  const int64_t grain = table.grain() / std::max<int64_t>(feature.width, 1) + 1;
  context.parallel_for(feature.lanes * feature.bags, grain, body);
}

struct Read {
  Feature feature;
  Source source;
  float* rows;

  // The call gives `total` floats in all.
  void run(js::Context& context, int64_t total) const {
    for_bags(context, source.table, feature, [&](int64_t begin, int64_t end) {
      if (feature.has_bags() || feature.weights) return pool(context, begin, end);
      const int64_t dim = feature.dim;
      const Words ids = feature.ids;
      const Store& store = source.table.store;
      const RowCopier copy(rows, total / dim, dim);
      store.find<true>(begin, end, ids, [&](int64_t i, uint32_t slot) {
        if (slot != kAbsent) return copy(i, store.row(slot));
        if (source.fallback) return copy(i, source.fallback);
        source.table.initializer.fill(ids[i], rows + i * dim, dim);
      });
    });
  }

  void pool(js::Context& context, int64_t begin, int64_t end) const {
    const int64_t dim = feature.dim;
    const float* weights = feature.weights;
    float* spare = context.scratch<float>(dim);
    RowSum sum(rows + begin * dim, dim, 0.0f);
    int64_t current = begin;
    const auto go_to = [&](int64_t bag) {
      for (; current < bag; sum.restart(rows + ++current * dim)) sum.flush();
    };
    read_bags(source.table, feature, begin, end, [&](int64_t bag, int64_t i, uint32_t slot) {
      go_to(bag);
      const float weight = weights ? weights[i] : 1;
      if (weight == 0) return;
      sum.add(weight, source.row(slot, feature.ids[i], spare));
      if (slot == kAbsent) sum.flush();  // The next such key takes the spare row.
    });
    go_to(end);
  }
};

// The method has `places` for features, which `owners` may not fill. _signatures.py has its arrays.
inline void read(const Table& first, js::Context& context, Untyped call, int places) {
  const Tables tables(first, context, call.array<Handles>(0));
  const Numbers owners = call.tuple(0), defaulted = call.tuple(1);
  const float* defaults = call.array<js::In<float, 1>>(1).data();  // Rows, end to end.
  Read* reads = context.scratch<Read>(owners.size());
  int64_t work = 0, total = 0;
  for (int f = 0; f < owners.size(); ++f) {
    const auto rows = call.array<js::Out<float, 3>>(3 + 3 * places + f);
    const Feature feature(call, 3 + 3 * f, rows);
    const Table& table = tables.at(owners(f), feature.dim);
    new (reads + f) Read{feature, {table, defaulted(f) ? defaults : nullptr}, rows.data()};
    defaults += defaulted(f) * feature.dim;
    work += feature.work(), total += rows.size();
    table.appetite.read(rows.data(), rows.size() * sizeof(float));
  }
  spread(context, owners.size(), work, [&](int64_t f) { reads[f].run(context, total); });
}

// The transpose of a read in its weights.
inline void weigh(const Table& table, js::Context& context, js::In<float, 1> fallback,
                  FeatureIds ids, Offsets offsets, js::In<float, 3> cotangents,
                  js::Out<float, 2> weights) {
  const int64_t dim = table.store.dim;
  const Feature feature(ids, offsets, Weights{}, cotangents.shape(1), dim);
  const Source source{table, fallback.size() ? fallback.data() : nullptr};
  std::fill(weights.begin(), weights.end(), 0.0f);
  for_bags(context, table, feature, [&](int64_t begin, int64_t end) {
    float* spare = context.scratch<float>(dim);
    read_bags(table, feature, begin, end, [&](int64_t bag, int64_t i, uint32_t slot) {
      const float* row = source.row(slot, feature.ids[i], spare);
      weights.data()[i] = dot(row, cotangents.data() + bag * dim, dim);
    });
  });
}

inline void version(const Table& table, uint32_t& changes) { changes = table.changes; }

inline void require_version(const Table& table, uint32_t changes) {
  if (changes == table.changes) return;
  throw std::logic_error(
      "the table was written between the forward and the backward pass, so the gradient of "
      "'weights' is lost; write after the backward pass, or use stop_gradient(weights)");
}

inline void contains(const Table& table, js::Context& context, Ids ids, js::Out<bool, 1> found) {
  context.parallel_for(ids.shape(0), Table::kFindGrain, [&](int64_t begin, int64_t end) {
    table.store.find(begin, end, Words{ids.data()},
                     [&](int64_t i, uint32_t slot) { found(i) = slot != kAbsent; });
  });
}

inline void gradient_norm(const Table& first, js::Context& context, Handles handles, float& norm) {
  const Tables tables(first, context, handles);
  double *sums = context.scratch<double>(tables.size()), total = 0;
  int64_t work = 0;
  for (const Table* table : tables) work += table->pending.size * table->store.dim;
  spread(context, tables.size(), work,
         [&](int64_t k) { sums[k] = tables[k].pending.sum_of_squares(tables[k].store.dim); });
  for (size_t k = 0; k < tables.size(); ++k) total += sums[k];
  norm = std::sqrt(total);
}

}  // namespace embedding

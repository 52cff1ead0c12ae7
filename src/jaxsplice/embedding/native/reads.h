// Reading rows, for the features of one table or of many.
#pragma once

#include <tuple>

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

// Calls `visit(bag, i, row)` for each id of some bags, in order, where `row()` gives its row.
template <class Visit>
void read_bags(js::Context& context, const Source& source, const Feature& feature, int64_t begin,
               int64_t end, Visit visit) {
  float* spare = context.scratch<float>(feature.dim);
  feature.runs(begin, end, [&](Feature::Run run) {
    int64_t bag = run.begin, stop = run.start(bag + 1);
    const auto each = [&](int64_t i, uint32_t slot) {
      while (i >= stop) stop = run.start(++bag + 1);
      visit(bag, i, [&] { return source.row(slot, feature.ids[i], spare); });
    };
    source.table.store.find<true>(run.start(bag), run.start(run.end), feature.ids, each);
  });
}

template <class Body>
void for_bags(js::Context& context, const Table& table, const Feature& feature, Body body) {
  const int64_t grain = table.grain() / std::max<int64_t>(feature.width, 1) + 1;
  context.parallel_for(feature.lanes * feature.bags, grain, body);
}

struct Read {
  Feature feature;
  float* rows;

  // The call gives `total` floats in all.
  void run(js::Context& context, const Source& source, int64_t total) const {
    for_bags(context, source.table, feature, [&](int64_t begin, int64_t end) {
      if (feature.has_bags() || feature.weights) return pool(context, source, begin, end);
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

  void pool(js::Context& context, const Source& source, int64_t begin, int64_t end) const {
    const int64_t dim = feature.dim;
    const float* weights = feature.weights;
    std::fill(rows + begin * dim, rows + end * dim, 0.0f);
    read_bags(context, source, feature, begin, end, [&](int64_t bag, int64_t i, auto row) {
      const float weight = weights ? weights[i] : 1;
      if (weight != 0) add_row(rows + bag * dim, weight, row(), dim);
    });
  }
};

// `defaults` has a row for each feature that `defaulted` marks, end to end.
[[gnu::noinline]] inline void read_all(const Table& first, js::Context& context, Handles handles,
                                       js::In<float, 1> defaults, Numbers owners, Numbers defaulted,
                                       const std::vector<Read>& reads) {
  const Tables tables(first, context, handles);
  std::vector<Source> sources;
  sources.reserve(reads.size());
  int64_t work = 0, total = 0, at = 0;
  for (size_t f = 0; f < reads.size(); ++f) {
    const Feature& feature = reads[f].feature;
    const float* fallback = defaulted(f) ? defaults.data() + at : nullptr;
    sources.push_back({tables.at(owners(f), feature.dim), fallback});
    at += defaulted(f) * feature.dim;
    work += feature.work();
    const int64_t floats = feature.lanes * feature.bags * feature.dim;
    sources[f].table.appetite.read(floats * sizeof(float));
    total += floats;
  }
  spread(context, reads.size(), work, [&](int64_t f) { reads[f].run(context, sources[f], total); });
}

// A signature has a fixed number of places for features, which `owners` may not fill. After the
// arrays of each place come the static values, and then the result of each place.
template <class Arguments, size_t... kPlace>
void read_places(const Table& first, js::Context& context, Handles handles,
                 js::In<float, 1> defaults, const Arguments& all, std::index_sequence<kPlace...>) {
  constexpr size_t kCount = sizeof...(kPlace);
  const FeatureIds* ids[] = {&std::get<3 * kPlace>(all)...};
  const Offsets* offsets[] = {&std::get<3 * kPlace + 1>(all)...};
  const Weights* weights[] = {&std::get<3 * kPlace + 2>(all)...};
  const Numbers owners = std::get<3 * kCount>(all), defaulted = std::get<3 * kCount + 1>(all);
  const js::Out<float, 3>* rows[] = {&std::get<5 * kCount + 2 + kPlace>(all)...};
  std::vector<Read> reads;
  reads.reserve(owners.size());
  for (int64_t f = 0; f < owners.size(); ++f) {
    const Feature feature(*ids[f], *offsets[f], *weights[f], rows[f]->shape(1), rows[f]->shape(2));
    reads.push_back({feature, rows[f]->data()});
  }
  read_all(first, context, handles, defaults, owners, defaulted, reads);
}

template <class... Arguments>
void read_one(const Table& first, js::Context& context, Handles handles, js::In<float, 1> defaults,
              Lanes, const Arguments&... all) {
  read_places(first, context, handles, defaults, std::tie(all...),
              std::make_index_sequence<sizeof...(all) / 6>());
}

template <class... Arguments>
void read_many(const Table& first, js::Context& context, Handles handles, js::In<float, 1> defaults,
               Lanes lanes, const Arguments&... all) {
  read_one(first, context, handles, defaults, lanes, all...);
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
    read_bags(context, source, feature, begin, end, [&](int64_t bag, int64_t i, auto row) {
      weights.data()[i] = dot(row(), cotangents.data() + bag * dim, dim);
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

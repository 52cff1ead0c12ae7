// C++ that derive=True cannot take. Each function joins several features, as each build is slow.
#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <vector>

__attribute__((noinline)) static double squared_gap(double a, double b) {
  return (a - b) * (a - b);
}

void energy(js::In<double, 2> x, js::In<int32_t, 1> kind, double eps, double& total) {
  total = 0;
  for (int64_t i = 0; i < x.shape(0); ++i) {
    for (int64_t j = 0; j < i; ++j) {
      double squared = 1;
      for (int k = 0; k < 3; ++k) squared += squared_gap(x(i, k), x(j, k));
      total += (kind[i] == kind[j] ? eps : 1 / eps) / std::sqrt(squared);
    }
  }
}

// Below zero, the root that is not chosen is NaN.
template <class T>
void guarded(T x, T& y) {
  const T root = std::sqrt(x) * std::log(x);
  y = x > 0 ? root : T(0.1) * std::tanh(x);
}

void advance(js::Out<double, 1> state, double dt, int64_t steps, double& norm, int32_t& taken) {
  for (taken = 0; taken < steps; ++taken) {
    const std::vector<double> before(state.begin(), state.end());
    for (int64_t i = 0; i < state.size(); ++i) state[i] += dt * std::cos(before[0] * before[i]);
  }
  norm = dt;
  for (double each : state) norm += each * each;
}

void layer(js::Context& context, js::In<double, 3> w, js::In<double, 2> x, js::Out<double, 3> y) {
  const int64_t m = w.shape(1), n = w.shape(2);
  for (int64_t item = 0; item < w.shape(0); ++item) {
    double* squares = context.scratch<double>(n);
    context.parallel_for(n, 2, [&](int64_t begin, int64_t end) {
      for (int64_t j = begin; j < end; ++j) squares[j] = x(item, j) * x(item, j);
    });
    context.parallel_for(m, [&](int64_t i) {
      double* row = context.scratch<double>(n);
      for (int64_t j = 0; j < n; ++j) row[j] = w(item, i, j) * squares[j];
      for (int64_t j = 0; j < n; ++j) y(item, i, j) = std::sin(row[j] * row[0]);
    });
  }
}

const std::vector<double> kNodes = {0.5, 1.5, 2.5};
double weights[3] = {3, 2, 1};

// The loop ends on convergence, and the number of calls is no part of the result.
void tabled(double x, double& y) {
  static int calls;
  ++calls;
  double root = x;
  while (std::abs(root * root - x) > 1e-15 * x) root = (root + x / root) / 2;
  y = 0;
  for (size_t i = 0; i < kNodes.size(); ++i) y += weights[i] * std::sin(kNodes[i] * root);
  y *= js::stop_gradient(x * x) + x;
}

// Enzyme cannot tell whether `state` points to memory with a derivative.
void recurrent(js::In<double, 1> w, js::In<double, 1> start, int64_t steps, double& y) {
  const int64_t n = w.size();
  std::vector<double> states(steps * n);
  const double* state = start.data();
  for (int64_t step = 0; step < steps; ++step) {
    for (int64_t i = 0; i < n; ++i) states[step * n + i] = std::tanh(w[i] * state[i] + state[0]);
    state = &states[step * n];
  }
  y = state[n - 1];
}

// Copies that overlap, and loops that end before they start, whose caches have negative sizes.
void delayed(js::In<double, 1> x, int64_t steps, double& y) {
  const int64_t n = x.size();
  std::vector<double> line(x.begin(), x.end());
  const auto damp = [&](int64_t first) {
    for (int64_t i = first; i < n; ++i) line[i] *= std::cos(line[i - 1]);
  };
  for (int64_t step = 0; step < steps; ++step) {
    std::copy(line.begin() + 1, line.end(), line.begin());
    for (int64_t i = n - 1; i > 0; --i) line[i] = line[i - 1];
    line[0] += line[n - 1];
    damp(3), damp(6), damp(7), damp(8);
  }
  y = line[0] * line[1] + line[n - 1];
}

void checked(double x, int64_t steps, double& y) {
  std::vector<double> work(1 << 17, x);
  y = x;
  for (int64_t step = 0; step < steps; ++step) y = std::sin(y * work[step % work.size()]);
  if (x < 0) throw std::domain_error("x is negative");
}

static void quicksort(double* a, int low, int high) {
  if (low >= high) return;
  const double pivot = a[(low + high) / 2];
  int i = low, j = high;
  while (i <= j) {
    while (a[i] < pivot) ++i;
    while (a[j] > pivot) --j;
    if (i <= j) std::swap(a[i++], a[j--]);
  }
  quicksort(a, low, j);
  quicksort(a, i, high);
}

// In each, the place at which an inner loop stopped is used after the loop around it.
void sorted(js::In<double, 1> x, js::Out<double, 1> y) {
  std::vector<double> work(x.begin(), x.end());
  std::sort(work.begin(), work.end());
  std::copy(work.begin(), work.end(), y.begin());
}

void quick(js::In<double, 1> x, js::Out<double, 1> y) {
  std::copy(x.begin(), x.end(), y.begin());
  quicksort(y.data(), 0, y.size() - 1);
}

// After a test of `n`, the compiler makes two allocations of the vector, with one `delete`.
void cubed(js::In<double, 1> x, js::Out<double, 1> y) {
  const int64_t n = x.size();
  if (n) y[0] = x[0];
  std::vector<double> squares(n);
  for (int64_t i = 0; i < n; ++i) squares[i] = x[i] * x[i];
  for (int64_t i = 0; i < n; ++i) y[i] = squares[i] * x[i];
}

static std::optional<double> root(double a) {
  if (a < 0) return {};
  return std::sqrt(a);
}

// At -1, each term is NaN or has no finite slope. It passes through memory, and is not used.
void masked(js::In<double, 1> x, js::Out<double, 1> y) {
  std::vector<double> terms(x.size());
  for (int64_t i = 0; i < x.size(); ++i) {
    const double a = x[i], log = std::log(a);
    terms[i] = std::sqrt(a) + std::asin(a) + std::exp(-1e3 * a) + std::log1p(a) + std::sin(log) +
               std::tanh(log) + std::cbrt(a + 1) + std::atan2(log, a) + std::fma(log, a, a);
  }
  for (int64_t i = 0; i < x.size(); ++i) y[i] = x[i] < 0 ? x[0] : terms[i];
  for (int64_t i = 0; i < x.size(); ++i) y[i] *= root(x[i]).value_or(x[0]);
}

void origin(js::In<double, 1> x, double& y) {
  y = std::hypot(x[0], x[1]) * x[2];
  for (int k = 0; k < x.size(); ++k) y += x[k] * std::pow(x[0], k);
}

void roots(js::In<double, 1> x, js::Out<double, 1> y) {
  for (int64_t i = 0; i < x.size(); ++i) y[i] = 3 * std::sqrt(2 * x[i]);
}

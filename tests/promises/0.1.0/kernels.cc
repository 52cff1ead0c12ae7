// The source of kernels.jsl. Neither may change: they stand for what users stored with 0.1.0.
#include <string_view>

template <class T>
void scale(T x, int64_t k, T& y) {
  y = k * x;
}

void matvec(js::In<float, 2> a, js::In<float, 1> x, js::Out<float, 1> y) {
  for (int64_t i = 0; i < a.shape(0); ++i) {
    y(i) = 0;
    for (int64_t j = 0; j < a.shape(1); ++j) y(i) += a(i, j) * x(j);
  }
}

void reverse(js::Context& context, js::Out<float, 2> x) {
  float* row = context.scratch<float>(x.shape(1));
  for (int64_t i = 0; i < x.shape(0); ++i) {
    for (int64_t j = 0; j < x.shape(1); ++j) row[j] = x(i, j);
    for (int64_t j = 0; j < x.shape(1); ++j) x(i, j) = row[x.shape(1) - 1 - j];
  }
}

void measure(float x, double by, std::string_view text, float& y) {
  if (x < 0) throw js::Error("%g is negative", x);
  y = x * by + text.size();
}

struct Total {
  explicit Total(int64_t start) : sum(start) {}
  void add(int32_t x) { sum += x; }
  void get(int32_t& y) const { y = sum; }
  int64_t sum;
};

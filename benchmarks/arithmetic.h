// The arithmetic that every contestant runs, so that only the way to it differs.
#include <cstdint>

inline void add_floats(const float *a, const float *b, float *y, int64_t size) {
  for (int64_t i = 0; i < size; i++) y[i] = a[i] + b[i];
}

inline void axpby_floats(const float *a, const float *b, float *y, int64_t size, float alpha,
                         float beta) {
  for (int64_t i = 0; i < size; i++) y[i] = alpha * a[i] + beta * b[i];
}

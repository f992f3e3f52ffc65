// The arithmetic that every contestant runs, so that only the way to it differs.
#include <cmath>
#include <cstdint>

template <class T>
void add_as(const void *a, const void *b, void *y, int64_t size) {
  for (int64_t i = 0; i < size; i++) {
    static_cast<T *>(y)[i] = static_cast<const T *>(a)[i] + static_cast<const T *>(b)[i];
  }
}

// float32, float64 or int8.
inline void add_any(int bits, const void *a, const void *b, void *y, int64_t size) {
  (bits == 32 ? add_as<float> : bits == 64 ? add_as<double> : add_as<int8_t>)(a, b, y, size);
}

inline void axpby_floats(const float *a, const float *b, float *y, int64_t size, float alpha,
                         float beta) {
  for (int64_t i = 0; i < size; i++) y[i] = alpha * a[i] + beta * b[i];
}

// Along rows of `width`, as in examples/ops.cc.
inline void rms_norm_floats(const float *x, const float *weight, float *y, int64_t size,
                            int64_t width) {
  for (int64_t row = 0; row < size; row += width) {
    double sum = 0;
    for (int64_t i = 0; i < width; i++) sum += double{x[row + i]} * x[row + i];
    const float scale = 1 / std::sqrt(sum / width + 1e-6);
    for (int64_t i = 0; i < width; i++) y[row + i] = weight[i] * x[row + i] * scale;
  }
}

// About a microsecond for each element, and no memory traffic.
inline void churn_floats(const float *a, const float *b, float *y, int64_t size) {
  for (int64_t i = 0; i < size; i++) {
    float value = a[i];
    for (int step = 0; step < 100; step++) value = std::sin(value + b[i]);
    y[i] = value;
  }
}

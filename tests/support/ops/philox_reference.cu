// cuRAND's own initialisation, compiled for the host so that it runs without a GPU.
#include <cstring>

#define QUALIFIERS static inline __host__ __device__
#include "lib_api.h"

extern "C" int reference_state(unsigned long long seed, unsigned long long index, void *bytes) {
  auto *state = static_cast<curandStatePhilox4_32_10_t *>(std::memset(bytes, 0, 64));
  curand_init(seed, index, 0, state);
  return sizeof *state;
}

mxnet::ext::MXReturnValue initialize(int) { return mxnet::ext::MX_SUCCESS; }

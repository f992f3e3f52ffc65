/* Packets: SIMD vectors of float or double, for C and C++, with GCC or Clang.
 *
 * In C, a packet type P is named mxshim_<f32|f64>_<arch>. It has + - * / and p[lane], and:
 *   P_size                   its number of lanes
 *   P_fill(value)
 *   P_load(from)             `from` is aligned to sizeof(P)
 *   P_load_unaligned(from)
 *   P_store(to, p)           `to` is aligned to sizeof(P)
 *   P_store_unaligned(to, p)
 *   P_sum(p)
 * In C++, mxshim::Packet<DType, Arch> has the same under mshadow's names.
 *
 * The archs are plain (one lane), sse2, avx2 and avx512 on x86-64, neon on AArch64, and native:
 * the widest that the compiler's flags allow. To choose at run time instead, mark a function with
 * MXSHIM_TARGET_<arch>, and call it only if MXSHIM_CPU_HAS_<arch>. */
#ifndef MXSHIM_PACKET_H_
#define MXSHIM_PACKET_H_

#define MXSHIM_TARGET_plain
#define MXSHIM_TARGET_native
#define MXSHIM_CPU_HAS_plain 1

#if defined(__x86_64__)
#define MXSHIM_TARGET_sse2
#define MXSHIM_TARGET_avx2 __attribute__((target("avx2")))
#define MXSHIM_TARGET_avx512 __attribute__((target("avx512f")))
#define MXSHIM_CPU_HAS_sse2 1
#define MXSHIM_CPU_HAS_avx2 __builtin_cpu_supports("avx2")
#define MXSHIM_CPU_HAS_avx512 __builtin_cpu_supports("avx512f")
/* X(name in C, name in C++, bytes) for each SIMD arch of this processor family, narrowest first. */
#define MXSHIM_SIMD_ARCHS(X) X(sse2, kSSE2, 16) X(avx2, kAVX2, 32) X(avx512, kAVX512, 64)
#elif defined(__aarch64__)
#define MXSHIM_TARGET_neon
#define MXSHIM_CPU_HAS_neon 1
#define MXSHIM_SIMD_ARCHS(X) X(neon, kNEON, 16)
#else
#define MXSHIM_SIMD_ARCHS(X)
#endif

#if defined(__AVX512F__)
#define MXSHIM_NATIVE_BYTES(T) 64
#elif defined(__AVX2__)
#define MXSHIM_NATIVE_BYTES(T) 32
#elif defined(__x86_64__) || defined(__aarch64__)
#define MXSHIM_NATIVE_BYTES(T) 16
#else
#define MXSHIM_NATIVE_BYTES(T) sizeof(T)
#endif

#define MXSHIM_PACKET_IN_C_(P, T, TARGET, BYTES)                                               \
  typedef T P __attribute__((vector_size(BYTES), aligned(BYTES), may_alias));                  \
  typedef T P##_unaligned_ __attribute__((vector_size(BYTES), aligned(1), may_alias));         \
  enum { P##_size = BYTES / sizeof(T) };                                                       \
  static inline TARGET P P##_fill(T value) {                                                   \
    const P zero = {0};                                                                        \
    return value - zero; /* adding would lose the sign of -0.0 */                              \
  }                                                                                            \
  static inline TARGET P P##_load(const T *from) { return *(const P *)from; }                  \
  static inline TARGET P P##_load_unaligned(const T *from) {                                   \
    return *(const P##_unaligned_ *)from;                                                      \
  }                                                                                            \
  static inline TARGET void P##_store(T *to, P p) { *(P *)to = p; }                            \
  static inline TARGET void P##_store_unaligned(T *to, P p) { *(P##_unaligned_ *)to = p; }     \
  static inline TARGET T P##_sum(P p) {                                                        \
    for (int half = P##_size / 2; half; half /= 2) {                                           \
      for (int i = 0; i < half; i++) p[i] += p[i + half];                                      \
    }                                                                                          \
    return p[0];                                                                               \
  }

#ifdef __cplusplus
namespace mxshim {
enum PacketArch { kPlain, kSSE2, kAVX2, kAVX512, kNEON, kNative };
template <class DType, PacketArch Arch = kNative>
struct Packet;
}  // namespace mxshim

#define MXSHIM_PACKET_OPERATOR_(TARGET, op)                                   \
  friend TARGET Packet operator op(const Packet &a, const Packet &b) {        \
    return Packet{a.lanes op b.lanes};                                        \
  }
#define MXSHIM_PACKET_IN_CXX_(P, T, TARGET, ARCH)                                              \
  namespace mxshim {                                                                           \
  template <>                                                                                  \
  struct Packet<T, ARCH> {                                                                     \
    enum { size = P##_size };                                                                  \
    P lanes;                                                                                   \
    static TARGET Packet Fill(T value) { return Packet{P##_fill(value)}; }                     \
    static TARGET Packet Load(const T *from) { return Packet{P##_load(from)}; }                \
    static TARGET Packet LoadUnAligned(const T *from) {                                        \
      return Packet{P##_load_unaligned(from)};                                                 \
    }                                                                                          \
    TARGET void Store(T *to) const { P##_store(to, lanes); }                                   \
    TARGET void StoreUnAligned(T *to) const { P##_store_unaligned(to, lanes); }                \
    TARGET T Sum() const { return P##_sum(lanes); }                                            \
    TARGET Packet &operator=(T value) { return lanes = P##_fill(value), *this; }               \
    MXSHIM_PACKET_OPERATOR_(TARGET, +)                                                         \
    MXSHIM_PACKET_OPERATOR_(TARGET, -)                                                         \
    MXSHIM_PACKET_OPERATOR_(TARGET, *)                                                         \
    MXSHIM_PACKET_OPERATOR_(TARGET, /)                                                         \
  };                                                                                           \
  }
#else
#define MXSHIM_PACKET_IN_CXX_(P, T, TARGET, ARCH)
#endif

#define MXSHIM_PACKET_(P, T, TARGET, ARCH, BYTES) \
  MXSHIM_PACKET_IN_C_(P, T, TARGET, BYTES) MXSHIM_PACKET_IN_CXX_(P, T, TARGET, ARCH)
#define MXSHIM_PACKETS_(arch, ARCH, F32_BYTES, F64_BYTES)                        \
  MXSHIM_PACKET_(mxshim_f32_##arch, float, MXSHIM_TARGET_##arch, ARCH, F32_BYTES) \
  MXSHIM_PACKET_(mxshim_f64_##arch, double, MXSHIM_TARGET_##arch, ARCH, F64_BYTES)
#define MXSHIM_SIMD_PACKETS_(arch, ARCH, BYTES) MXSHIM_PACKETS_(arch, ARCH, BYTES, BYTES)

MXSHIM_PACKETS_(plain, kPlain, sizeof(float), sizeof(double))
MXSHIM_PACKETS_(native, kNative, MXSHIM_NATIVE_BYTES(float), MXSHIM_NATIVE_BYTES(double))
MXSHIM_SIMD_ARCHS(MXSHIM_SIMD_PACKETS_)

#endif

// `alike<A, B>`: whether two types are the same to a C caller. Constness does not count, an enum is
// an int, and our opaque token stands for any pointer to one of the library's C++ functions.
#include <type_traits>

#include "lib_api.h"
#include "mxshim/op_abi.h"

template <class T>
struct Plain {
  using type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
using plain = typename Plain<std::remove_const_t<T>>::type;

template <class T>
struct Plain<T *> {
  using type = plain<T> *;
};
template <class Result, class... Arguments>
struct Plain<Result (*)(Arguments...)> {
  using type = std::conditional_t<(std::is_reference_v<Arguments> || ...), MXShimToken,
                                  plain<Result> (*)(plain<Arguments>...)>;
};

template <class A, class B>
constexpr bool alike = std::is_same_v<plain<A>, plain<B>>;

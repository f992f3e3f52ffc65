// Packed functions that hand values back, keep them, and misbehave on request.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>

#include "mxshim/packed.h"

#ifndef BOX_CODE
#define BOX_CODE 70
#endif
#define RUNTIME (*mxshim_runtime)
#define GIVE(code, member, value) return result->member = (value), *result_code = (code), 0
#define GIVE_NEW(code, ...) return *result_code = (code), !(result->v_handle = (__VA_ARGS__))

static std::atomic<int> destroyed;
struct Box {
  int64_t number;
  bool noisy = false;
  ~Box() {
    destroyed++;
    if (noisy) dprintf(1, "destroyed %d\n", int(number));
  }
};
template <>
struct mxshim::extension_type_info<Box> {
  static const int code = BOX_CODE;
};
static_assert(mxshim::extension_type_info<int>::code == 0);

static MXShimFunction *function(MXNetValue value) { return (MXShimFunction *)value.v_handle; }

MXSHIM_PACKED(echo) {
  RUNTIME.retain(values[0].v_handle, codes[0]);
  *result = values[0], *result_code = codes[0];
  return 0;
}
MXSHIM_PACKED(code_of) { GIVE(MXSHIM_INT, v_int64, codes[0]); }
MXSHIM_PACKED(bits_of) { GIVE(MXSHIM_UINT, v_uint64, values[0].v_uint64); }
MXSHIM_PACKED(forge) { GIVE(values[0].v_int64, v_uint64, values[1].v_uint64); }
MXSHIM_PACKED(as_str) {
  const auto *bytes = (const MXNetByteArray *)values[0].v_handle;
  return RUNTIME.copy_result(bytes->data, bytes->size, MXSHIM_STR, result, result_code);
}
MXSHIM_PACKED(add) {
  MXSHIM_EXPECT(MXSHIM_INT, MXSHIM_INT);
  GIVE(MXSHIM_INT, v_int64, values[0].v_int64 + values[1].v_int64);
}
MXSHIM_PACKED(fail) { return count ? RUNTIME.fail(values[0].v_str) : 1; }
MXSHIM_PACKED(throws) { throw std::out_of_range("too far"); }

// apply(f, *arguments)
MXSHIM_PACKED(apply) {
  return RUNTIME.call(function(values[0]), values + 1, codes + 1, count - 1, result, result_code);
}
MXSHIM_PACKED(apply_forged) {
  const int code = values[1].v_int64;
  return RUNTIME.call(function(values[0]), values + 2, &code, 1, result, result_code);
}
MXSHIM_PACKED(error_of) {
  if (!apply(self, values, codes, count, result, result_code)) return 0;
  const std::string text = RUNTIME.last_error();
  return RUNTIME.copy_result(text.data(), text.size(), MXSHIM_STR, result, result_code);
}
// apply_then_clean_up(f, clean_up) passes on f's error, after another call.
MXSHIM_PACKED(apply_then_clean_up) {
  const int failed = apply(self, values, codes, 1, result, result_code);
  RUNTIME.last_error();
  apply(self, values + 1, codes + 1, 1, result, result_code);
  return failed;
}

static MXNetValue kept;
static int kept_code;
MXSHIM_PACKED(keep) { return echo(self, values, codes, count, &kept, &kept_code); }
MXSHIM_PACKED(get_kept) { return echo(self, &kept, &kept_code, 1, result, result_code); }
MXSHIM_PACKED(drop_on_thread) {
  std::thread([] { RUNTIME.release(kept.v_handle, kept_code); }).join();
  return 0;
}
MXSHIM_PACKED(call_kept_on_thread) {
  int failed;
  std::thread([&] {
    failed = RUNTIME.call(function(kept), values, codes, count, result, result_code);
  }).join();
  return failed;
}
MXSHIM_PACKED(use_kept_after_exit) {
  static struct Late {
    ~Late() {
      MXNetValue value;
      int code;
      if (kept_code == MXSHIM_FUNCTION && RUNTIME.call(function(kept), 0, 0, 0, &value, &code)) {
        dprintf(1, "%s\n", RUNTIME.last_error());
      }
      RUNTIME.release(kept.v_handle, kept_code);
    }
  } late;
  return 0;
}

MXSHIM_PACKED(box) {
  return mxshim::give(new Box{values[0].v_int64, count > 1}, result, result_code);
}
MXSHIM_PACKED(unbox) {
  MXSHIM_EXPECT(mxshim::extension_type_info<Box>::code);
  GIVE(MXSHIM_INT, v_int64, static_cast<Box *>(values[0].v_handle)->number);
}
MXSHIM_PACKED(lend_box) {
  Box on_stack{7};
  MXNetValue value;
  value.v_handle = &on_stack;
  const int code = BOX_CODE;
  return RUNTIME.call(function(values[0]), &value, &code, 1, result, result_code);
}
MXSHIM_PACKED(count_destroyed) { GIVE(MXSHIM_INT, v_int64, destroyed); }

MXSHIM_PACKED(add_to_box) { GIVE(MXSHIM_INT, v_int64, ((Box *)self)->number + values[0].v_int64); }
MXSHIM_PACKED(adder) {
  const auto destroy = mxshim::extension_type<Box>("").destroy;
  Box *addend = new Box{values[0].v_int64};
  GIVE_NEW(MXSHIM_FUNCTION, RUNTIME.new_function(add_to_box, addend, destroy));
}

MXSHIM_PACKED(describe) {
  MXSHIM_EXPECT(MXSHIM_ARRAY);
  const DLTensor &t = *(const DLTensor *)values[0].v_handle;
  std::string text = std::to_string(uintptr_t(t.data) + t.byte_offset);
  for (int number : {t.device.device_type, +t.dtype.code, +t.dtype.bits,
                     ((const MXShimArray *)&t)->read_only}) {
    text += " " + std::to_string(number);
  }
  for (int i = 0; i < t.ndim; i++) text += " " + std::to_string(t.shape[i]);
  for (int i = 0; t.strides && i < t.ndim; i++) text += " " + std::to_string(t.strides[i]);
  return RUNTIME.copy_result(text.data(), text.size(), MXSHIM_STR, result, result_code);
}
// C's own memory: the int32 array [[1, 3, 5], [2, 4, 6]], on the device of the given type.
MXSHIM_PACKED(c_array) {
  int64_t shape[] = {2, 3}, strides[] = {1, 2};
  auto *data = new int32_t[7]{0, 1, 2, 3, 4, 5, 6};
  const DLTensor tensor = {data, {int(values[0].v_int64), 0}, 2, {0, 32, 1}, shape, strides, 4};
  GIVE_NEW(MXSHIM_ARRAY, RUNTIME.new_array(&tensor, data, [](void *memory) {
    std::fill_n((volatile int32_t *)memory, 7, -1);
    delete[] (int32_t *)memory;
    destroyed++;
  }));
}

MXSHIM_PACKED(get_global) {
  MXShimFunction *found = RUNTIME.get_global(values[0].v_str);
  GIVE(found ? MXSHIM_FUNCTION : MXSHIM_NULL, v_handle, found);
}
MXSHIM_PACKED(set_global) { return RUNTIME.set_global(values[0].v_str, function(values[1])); }

#define F(name) MXSHIM_FUNCTION_NAMED(#name, name)
MXSHIM_EXPORT(mxshim::extension_type<Box>("Box"), F(echo), F(code_of), F(bits_of), F(forge),
              F(as_str), F(add), F(fail), F(throws), F(apply), F(apply_forged), F(error_of),
              F(apply_then_clean_up), F(keep), F(get_kept), F(drop_on_thread),
              F(call_kept_on_thread), F(use_kept_after_exit), F(box), F(unbox), F(lend_box),
              F(count_destroyed), F(adder), F(describe), F(c_array), F(get_global), F(set_global))

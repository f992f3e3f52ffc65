// Asking a library about a call, and copying out what it allocates for the answer.
#include <algorithm>

#include "host/arguments.h"
#include "host/guard.h"

using namespace mxshim;

namespace {

// A list of shapes that the library allocated.
struct ShapeAnswer {
  // Appends them to `end` unless they make no sense, and frees them either way.
  bool move_to(int64_t *&end, int count, MXShimDestroy free) const {
    bool sound = count == 0 || (rows && ndims);
    for (int i = 0; i < count && sound; i++) {
      sound = ndims[i] >= 0 && ndims[i] <= MXSHIM_MAX_NDIM && (rows[i] || ndims[i] == 0);
      if (!sound) break;
      *end++ = ndims[i];
      end = std::copy_n(rows[i], ndims[i], end);
    }
    if (rows) std::for_each(rows, rows + count, free);
    free(rows);
    free(ndims);
    return sound;
  }

  unsigned **rows = nullptr;
  int *ndims = nullptr;
};

template <class Call>
int ask(const MXShimHost *host, const char *packed_attrs, int num_attrs, Call &&call) {
  return allocating([&] {
    const Attrs attrs(packed_attrs, num_attrs);
    return guarded(*host, [&] {
      return call(host->library->entries, attrs.keys(), attrs.values());
    });
  });
}

}  // namespace

int mxshim_parse_attrs(const MXShimHost *host, MXShimToken token, const char *attrs,
                       int num_attrs, int *counts) {
  return ask(host, attrs, num_attrs, [&](auto &entries, auto keys, auto values) {
    return entries._opCallParseAttrs(token, keys, values, num_attrs, counts, counts + 1);
  });
}

int mxshim_mutated_inputs(const MXShimHost *host, MXShimToken token, const char *attrs,
                          int num_attrs, int *indices, int capacity, int *count) {
  return ask(host, attrs, num_attrs, [&](auto &entries, auto keys, auto values) {
    int *answer = nullptr;
    if (!entries._opCallMutateInputs(token, keys, values, num_attrs, &answer, count)) return false;
    if (answer) std::copy_n(answer, std::min(*count, capacity), indices);
    else if (*count) *count = -1;
    entries._opCallFree(answer);
    return true;
  });
}

int mxshim_infer_codes(const MXShimHost *host, MXShimInferCodes entry, MXShimToken token,
                       const char *attrs, int num_attrs, int *codes, int num_inputs,
                       int num_outputs) {
  return ask(host, attrs, num_attrs, [&](auto &, auto keys, auto values) {
    return entry(token, keys, values, num_attrs, codes, num_inputs, codes + num_inputs,
                 num_outputs);
  });
}

int mxshim_infer_shapes(const MXShimHost *host, MXShimToken token, const char *attrs,
                        int num_attrs, const int64_t *shapes, int num_inputs, int num_outputs,
                        int64_t *answer) {
  return allocating([&] {
    Shapes<unsigned> given(shapes, num_inputs);
    bool sound = true;
    const int status = ask(host, attrs, num_attrs, [&](auto &entries, auto keys, auto values) {
      ShapeAnswer inputs, outputs;
      if (!entries._opCallInferShape(token, keys, values, num_attrs, given.rows.data(),
                                     given.ndims.data(), num_inputs, &inputs.rows, &inputs.ndims,
                                     &outputs.rows, &outputs.ndims, num_outputs)) {
        return false;
      }
      int64_t *end = answer + 1;
      sound &= inputs.move_to(end, num_inputs, entries._opCallFree);
      sound &= outputs.move_to(end, num_outputs, entries._opCallFree);
      answer[0] = end - answer - 1;
      return true;
    });
    return status || sound ? status : mxshim_fail(MXSHIM_BAD_SHAPE, nullptr);
  });
}

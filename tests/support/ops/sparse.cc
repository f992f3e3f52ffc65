// Sparse operators on float32. Like real ones, they rely on sorted and distinct indices.
#include "common.h"

static MXSparse &sparse(Tensors *tensors, int i) { return *tensors->at(i).data<MXSparse>(); }
static float *values(const MXSparse &tensor) { return static_cast<float *>(tensor.data); }

// Output 0 is input 0 times `factor`, with the same storage and indices.
static MXReturnValue scaled(Tensors *in, Tensors *out, const OpResource &res, float factor) {
  if (in->at(0).stype == kDefaultStorage) {
    EACH(i, out->at(0)) floats(out, 0)[i] = factor * floats(in, 0)[i];
    return MX_SUCCESS;
  }
  const MXSparse &from = sparse(in, 0);
  MXSparse &to = sparse(out, 0);
  const int indptr_length = in->at(0).stype == kCSRStorage ? from.indptr_len : 0;
  res.alloc_sparse(&to, 0, from.indices_len, indptr_length);
  std::copy_n(from.indptr, indptr_length, to.indptr);
  std::copy_n(from.indices, from.indices_len, to.indices);
  for (int64_t i = 0; i < from.data_len; i++) values(to)[i] = factor * values(from)[i];
  return MX_SUCCESS;
}
static MXReturnValue stored_like_first(const Attrs &, Codes *in, Codes *out) {
  out->assign(out->size(), in->at(0));
  return MX_SUCCESS;
}
KERNEL(scale) { return scaled(in, out, res, number(attrs, "factor", 2)); }
FLOAT_OP(sparse_scale, 1, 1)
    .setInferSType(stored_like_first)
    .setForward(scale, "cpu")
    .setBackward(scale, "cpu");

// The factor is the number of forward calls so far.
struct Count : CustomStatefulOp {
  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &res) override {
    return scaled(in, out, res, ++calls);
  }
  MXReturnValue Backward(Tensors *in, Tensors *out, const OpResource &res) override {
    return scaled(in, out, res, calls);
  }
  int calls = 0;
};
CREATOR(create) {
  *state = new Count;
#if MX_LIBRARY_VERSION > 7
  (*state)->ignore_warn = true;
#endif
  return MX_SUCCESS;
}
FLOAT_OP(sparse_count, 1, 1).setInferSType(stored_like_first).setCreateOpState(create, "cpu");

// A CSR matrix times a dense vector. The gradients are dense.
static MXReturnValue matvec_storage(const Attrs &, Codes *in, Codes *out) {
  if (out->size() == 1) *in = {kCSRStorage, kDefaultStorage};
  out->assign(out->size(), kDefaultStorage);
  return MX_SUCCESS;
}
static MXReturnValue matvec_shape(const Attrs &, Shapes *in, Shapes *out) {
  in->at(1) = {in->at(0).at(1)};
  out->at(0) = {in->at(0).at(0)};
  return MX_SUCCESS;
}
#define EACH_ENTRY(row, k, matrix)                           \
  for (int64_t row = 0; row + 1 < (matrix).indptr_len; row++) \
    for (int64_t k = (matrix).indptr[row]; k < (matrix).indptr[row + 1]; k++)
KERNEL(matvec) {
  const MXSparse &a = sparse(in, 0);
  std::fill_n(floats(out, 0), out->at(0).size(), 0);
  EACH_ENTRY(row, k, a) {
    if (k > a.indptr[row] && a.indices[k] <= a.indices[k - 1]) return MX_FAIL;
    floats(out, 0)[row] += values(a)[k] * floats(in, 1)[a.indices[k]];
  }
  return MX_SUCCESS;
}
KERNEL(matvec_backward) {
  const MXSparse &a = sparse(in, 1);
  const int64_t columns = in->at(2).size();
  EACH(i, out->at(0)) floats(out, 0)[i] = floats(in, 0)[i / columns] * floats(in, 2)[i % columns];
  std::fill_n(floats(out, 1), columns, 0);
  EACH_ENTRY(row, k, a) floats(out, 1)[a.indices[k]] += floats(in, 0)[row] * values(a)[k];
  return MX_SUCCESS;
}
OP(matvec, 2, 1, all_float32, matvec_shape)
    .setInferSType(matvec_storage)
    .setForward(matvec, "cpu")
    .setBackward(matvec_backward, "cpu");

// A dense matrix as CSR. It asks for room for every element, and then for what it used.
KERNEL(compress) {
  const int64_t rows = in->at(0).shape[0], columns = in->at(0).shape[1];
  MXSparse &to = sparse(out, 0);
  res.alloc_sparse(&to, 0, rows * columns, rows + 1);
  int64_t used = to.indptr[0] = 0;
  for (int64_t row = 0; row < rows; to.indptr[++row] = used) {
    for (int64_t column = 0; column < columns; column++) {
      const float value = floats(in, 0)[row * columns + column];
      if (value) values(to)[used] = value, to.indices[used++] = column;
    }
  }
  if (!attrs.count("keep_room")) res.alloc_sparse(&to, 0, used, rows + 1);
  return MX_SUCCESS;
}
FLOAT_OP(compress, 1, 1).setInferSType(gives<kCSRStorage>).setForward(compress, "cpu");

// Doubles a sparse input's values in place.
KERNEL(double_in_place) {
  for (int64_t i = 0; i < sparse(in, 0).data_len; i++) values(sparse(in, 0))[i] *= 2;
  return MX_SUCCESS;
}
static MXReturnValue first(const Attrs &, Codes *indices) {
  indices->push_back(0);
  return MX_SUCCESS;
}
FLOAT_OP(double_in_place, 1, 0)
    .setInferSType(stored_like_first)
    .setMutateInputs(first)
    .setForward(double_in_place, "cpu");

// Adds `by` to a sparse input's indices in place. It may also reverse them, or empty the last row.
KERNEL(shift_in_place) {
  MXSparse &x = sparse(in, 0);
  for (int64_t i = 0; i < x.indices_len; i++) x.indices[i] += number(attrs, "by", 0);
  if (attrs.count("reverse")) std::reverse(x.indices, x.indices + x.indices_len);
  if (attrs.count("drop")) x.indptr[x.indptr_len - 1] = x.indptr[x.indptr_len - 2];
  return MX_SUCCESS;
}
FLOAT_OP(shift_in_place, 1, 0)
    .setInferSType(stored_like_first)
    .setMutateInputs(first)
    .setForward(shift_in_place, "cpu");

// Gives one entry of a CSR or row-sparse output, as wrongly as its attributes say.
static MXReturnValue careless_storage(const Attrs &attrs, Codes *, Codes *out) {
  out->at(0) = number(attrs, "storage", kCSRStorage);
  return MX_SUCCESS;
}
KERNEL(careless) {
  if (attrs.count("forget")) return MX_SUCCESS;
  const int rows = out->at(0).shape[0], pointers = out->at(0).stype == kCSRStorage ? rows + 1 : 0;
  MXSparse &to = sparse(out, 0);
  res.alloc_sparse(&to, number(attrs, "output", 0), number(attrs, "entries", 1),
                   number(attrs, "pointers", pointers));
  to.indices[0] = number(attrs, "index", 0);
  for (int i = 0; i < pointers; i++) to.indptr[i] = i ? number(attrs, "end", 1) : 0;
  return MX_SUCCESS;
}
FLOAT_OP(careless, 1, 1).setInferSType(careless_storage).setForward(careless, "cpu");

MXReturnValue initialize(int) { return MX_SUCCESS; }

// The tensors that a thread keeps between calls. A kernel may change them in any way, so each call
// writes every field again, and only their memory is reused.
#pragma once

#include "common.h"

namespace mxshim_sdk {
namespace {

// The host's description of the inputs or of the outputs, with an array for each field.
struct Columns {
  const int64_t **shapes;
  int *ndims;
  void **data;
  int *types;
  size_t *versions;
  const char **devices;
  int *device_ids, *stypes;
  void **indices, **indptr;
  int64_t *indices_len, *indptr_len;
};

// There is a vector for each small count, so that forward and backward do not resize each other's.
struct KeptTensors {
  static constexpr size_t kCounts = 8;
  std::vector<ext::MXTensor> by_count[kCounts];
  std::vector<ext::MXSparse> sparse;
};

// One call's use of kept tensors.
class Tensors {
 public:
  MXSHIM_INLINE Tensors(KeptTensors &kept, size_t count)
      : tensors_(kept.by_count[count % KeptTensors::kCounts]),
        sparse_(kept.sparse),
        count_(count) {
    if (MXSHIM_RARELY(tensors_.size() != count)) renew(tensors_, count);
  }

  MXSHIM_INLINE ~Tensors() {
    bool oversized = count_ > kMostItems || tensors_.capacity() > kMostItems;
    for (const ext::MXTensor &each : tensors_) oversized |= each.shape.capacity() > kMostDims;
    if (MXSHIM_RARELY(oversized)) {
      release(tensors_);
      release(sparse_);
    }
  }

  std::vector<ext::MXTensor> *get() { return &tensors_; }

  MXSHIM_INLINE void fill(const Columns &host) {
    size_t i = 0;
    for (ext::MXTensor &tensor : tensors_) {
      tensor.data_ptr = host.data[i];
      tensor.dtype = static_cast<ext::MXDType>(host.types[i]);
      tensor.verID = host.versions[i];
      tensor.ctx.dev_id = host.device_ids[i];
      tensor.stype = ext::kDefaultStorage;
      copy_dims(tensor.shape, host.shapes[i], host.ndims[i]);
      if (MXSHIM_RARELY(host.stypes[i])) make_sparse(tensor, host, i);
      describe(tensor, host.devices[i], host.types[i]);
      i++;
    }
  }

 private:
  // Resizing would copy the old tensors, and MXTensor's copy throws if its dtype is invalid.
  static MXSHIM_COLD void renew(std::vector<ext::MXTensor> &tensors, size_t count) {
    std::vector<ext::MXTensor>(count).swap(tensors);
  }

  MXSHIM_INLINE void make_sparse(ext::MXTensor &tensor, const Columns &host, size_t i) {
    const bool csr = host.stypes[i] != ext::kRowSparseStorage;
    if (sparse_.size() < count_) sparse_.resize(count_);
    ext::MXSparse &parts = sparse_[i] = ext::MXSparse();
    parts.set(host.data[i], host.shapes[i], host.ndims[i], host.indices[i], host.indices_len[i],
              csr ? host.indptr[i] : nullptr, csr ? host.indptr_len[i] : 0);
    tensor.data_ptr = &parts;
    tensor.stype = csr ? ext::kCSRStorage : ext::kRowSparseStorage;
  }

  // Sets the device's name and the DLTensor. The SDK handles whatever is unusual or invalid.
  static MXSHIM_INLINE void describe(ext::MXTensor &tensor, const char *device, unsigned type) {
    static const DLDataType kTypes[] = {{kDLFloat, 32, 1}, {kDLFloat, 64, 1}, {kDLFloat, 16, 1},
                                        {kDLUInt, 8, 1},   {kDLInt, 32, 1},   {kDLInt, 8, 1},
                                        {kDLInt, 64, 1}};
    const std::string &name = tensor.ctx.dev_type;
    const bool cpu = device[0] == 'c';
    const bool usual = (cpu || device[0] == 'g') && device[1] == 'p' && device[2] == 'u' &&
                       !device[3] && name.size() == 3 && !memcmp(name.data(), device, 4) &&
                       type < sizeof kTypes / sizeof *kTypes;
    if (MXSHIM_RARELY(!usual)) return describe_slowly(tensor, device);
    DLTensor &view = tensor.dltensor;
    view.data = tensor.data_ptr;
    view.ctx.device_type = cpu ? kDLCPU : kDLGPU;
    view.ctx.device_id = tensor.ctx.dev_id;
    view.ndim = tensor.shape.size();
    view.dtype = kTypes[type];
    view.shape = tensor.shape.data();
    view.strides = nullptr;
    view.byte_offset = 0;
  }

  static __attribute__((noinline)) void describe_slowly(ext::MXTensor &tensor, const char *device) {
    tensor.ctx.dev_type = device;
    tensor.setDLTensor();
  }

  std::vector<ext::MXTensor> &tensors_;
  std::vector<ext::MXSparse> &sparse_;
  const size_t count_;
};

}  // namespace
}  // namespace mxshim_sdk

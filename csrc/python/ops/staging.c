/* Which operands a kernel can use where they lie, and copies for the rest. */
#include "python/ops/ops.h"

static bool has_kernel_layout(const Call *call, const Operand *operand) {
  const size_t alignment = call->plan->native->options.alignment;
  return operand->flags & CONTIGUOUS && !((uintptr_t)operand->data & (alignment - 1));
}

/* The layout of a sparse operand is that of its stored values. */
static MXShimSpec stored_spec(const Operand *operand) {
  if (!operand->storage) return operand->spec;
  PyArrayObject *values = operand->layout;
  return (MXShimSpec){PyArray_DIMS(values), PyArray_NDIM(values), operand->spec.dtype};
}

static size_t size_of(const Call *call, const Operand *operand) {
  if (operand->storage) return PyArray_NBYTES(operand->layout);
  return call->plan->native->sizes[operand - call->operands];
}

/* This holds only for contiguous operands. */
static bool overlap(const Call *call, const Operand *one, const Operand *other) {
  const uintptr_t start = (uintptr_t)one->data, other_start = (uintptr_t)other->data;
  return Py_MAX(start, other_start) <
         Py_MIN(start + size_of(call, one), other_start + size_of(call, other));
}

/* 1, 0, or -1 for an exception. */
static int share_memory(const Call *call, const Operand *one, const Operand *other) {
  if (one->flags & other->flags & CONTIGUOUS) return overlap(call, one, other);
  PyArrayObject *first = operand_window(one), *second = first ? operand_window(other) : NULL;
  PyObject *answer =
      second ? PyObject_CallFunctionObjArgs(hooks.shares_memory, first, second, NULL) : NULL;
  const int truth = answer ? PyObject_IsTrue(answer) : -1;
  Py_XDECREF(first);
  Py_XDECREF(second);
  Py_XDECREF(answer);
  return truth;
}

static bool is_expanded(const Call *call, const Operand *operand) {
  if (operand->flags & CONTIGUOUS || !size_of(call, operand)) return false;
  const MXShimSpec spec = stored_spec(operand);
  const int64_t *strides = operand->layout ? PyArray_STRIDES(operand->layout) : operand->strides;
  for (int axis = 0; strides && axis < spec.ndim; axis++) {
    if (spec.shape[axis] > 1 && !strides[axis]) return true;
  }
  return false;
}

/* An output may overlap a mutated input, and then wins. Two of the same sort may not overlap. */
NOINLINE static bool check_writable(const Call *call, int index) {
  const Operand *operand = call->operands + index;
  if (operand->flags & IS_COPY) return refuse(call, MXSHIM_WRITES_COPY, index, 0);
  if (operand->flags & READ_ONLY) return refuse(call, MXSHIM_WRITES_READ_ONLY, index, 0);
  if (is_expanded(call, operand)) return refuse(call, MXSHIM_WRITES_EXPANDED, index, 0);
  for (int other = index < call->num_inputs ? 0 : call->num_inputs; other < index; other++) {
    if (!call->plan->native->written[other]) continue;
    const int shared = share_memory(call, call->operands + other, operand);
    if (shared) return shared > 0 && refuse(call, MXSHIM_WRITES_SHARED, index, other);
  }
  return true;
}

/* Operands of another layout are replaced by copies, so they are in nobody's way. The indices of a
 * sparse one are not, and must stay as they were checked. */
NOINLINE static bool overlaps_another(const Call *call, const Operand *operand) {
  for (const Operand *other = call->operands; other < call->operands + call->count; other++) {
    if (other != operand && has_kernel_layout(call, other) && overlap(call, operand, other)) {
      return true;
    }
    if (other->storage && sparse_indices_overlap(other, operand->data, size_of(call, operand))) {
      return true;
    }
  }
  return false;
}

bool choose_staged(Call *call, bool *any) {
  const bool *written = call->plan->native->written;
  bool staged_a_mutated_input = false;
  for (int i = 0; i < call->count; i++) {
    Operand *operand = call->operands + i;
    bool staged = !has_kernel_layout(call, operand) || call->keep == MXSHIM_KEEP_COPIES;
    if (MXSHIM_RARELY(written[i])) {
      if (!check_writable(call, i)) return false;
      const bool is_input = i < call->num_inputs;
      /* Copies go back in order, so an output must be one too if it is to win over an input. */
      staged = staged || (is_input ? call->keep : staged_a_mutated_input) ||
               overlaps_another(call, operand);
      staged_a_mutated_input |= staged && is_input;
    }
    if (MXSHIM_RARELY(staged)) operand->flags |= STAGED, *any = true;
  }
  return true;
}

static bool copy_between(const Call *call, const Operand *operand, bool back) {
  if (call->gpu >= 0) {
    return back ? !PyObject_SetItem(operand->owner, Py_Ellipsis, operand->copy)
                : !PyObject_SetItem(operand->copy, Py_Ellipsis, operand->owner);
  }
  PyArrayObject *window = operand_window(operand), *copy = (PyArrayObject *)operand->copy;
  const bool ok =
      window && !(back ? PyArray_CopyInto(window, copy) : PyArray_CopyInto(copy, window));
  Py_XDECREF(window);
  return ok;
}

static PyObject *allocate_like(Call *call, const Operand *operand, void **data) {
  if (call->gpu >= 0) return launch_allocate_like(call, operand->owner, data);
  return allocate_numpy(stored_spec(operand), call->plan->native->options.alignment, NULL, data);
}

NOINLINE bool stage(Call *call, void **data) {
  /* A kernel that is spared the zeroing may rely on what out= held. */
  const bool reads_outputs = call->has_out && call->plan->native->options.skip_zeroing;
  for (int i = 0; i < call->count; i++) {
    Operand *operand = call->operands + i;
    if (!(operand->flags & STAGED)) continue;
    if (!(operand->copy = allocate_like(call, operand, data + i))) return false;
    if ((i < call->num_inputs || reads_outputs) && !copy_between(call, operand, false)) {
      return false;
    }
  }
  return true;
}

NOINLINE bool copy_back(Call *call) {
  for (int i = 0; i < call->count; i++) {
    const Operand *operand = call->operands + i;
    if (!operand->copy || !call->plan->native->written[i]) continue;
    if (!copy_between(call, operand, true)) return false;
  }
  return true;
}

// States, and the call itself.
#include <alloca.h>

#include <cstring>
#include <memory>

#include "host/guard.h"
#include "host/plan.h"
#include "host/random.h"
#include "host/workspace.h"

namespace mxshim {
namespace {

struct State {
  MXShimHost host;
  void *instance = nullptr;
};

int construct(const Plan &plan, State &state) {
  const MXShimLibrary &library = *plan.host.library;
  const Attrs &attrs = plan.attrs;
  const int status = guarded(plan.host, [&] {
    const MXShimCreateState create = library.entries._opCallCreateOpState;
    if (library.abi == 7) {
      return reinterpret_cast<MXShimCreateStateV7>(reinterpret_cast<void (*)()>(create))(
          plan.token, attrs.keys(), attrs.values(), attrs.count, &state.instance);
    }
    return create(plan.token, attrs.keys(), attrs.values(), attrs.count, plan.device,
                  plan.device_id, plan.narrow.rows.data(), plan.narrow.ndims.data(),
                  plan.num_inputs, plan.dtypes.data(), &state.instance);
  });
  return status || state.instance ? status : mxshim_fail(MXSHIM_NULL_STATE, nullptr);
}

int destruct(const State &state) {
  const MXShimLibrary &library = *state.host.library;
  if (!library.entries._opCallDestroyOpState) return MXSHIM_OK;  // before ABI 11
  Turn turn(state.host.exclusive ? library.turns : nullptr);
  // After MXSHIM_DEADLOCK the library's holder is waiting on this thread, so nothing runs in it.
  if (turn.status == MXSHIM_GAVE_UP) return MXSHIM_OK;
  return catching(library, [&] {
    library.entries._opCallDestroyOpState(state.instance);
    return true;
  });
}

void destroy_state(void *pointer) {
  std::unique_ptr<State> state(static_cast<State *>(pointer));
  destruct(*state);
}

int compute(const Plan &plan, void *instance, const MXShimCall &call) {
  const int in = plan.num_inputs, out = plan.num_outputs;
  auto *versions = static_cast<size_t *>(alloca((in + out) * sizeof(size_t)));
  for (int i = 0; i < in + out; i++) versions[i] = call.first_version + i;
  static constexpr MXShimExtras kNone{};
  const MXShimExtras &extras = call.extras ? *call.extras : kNone;
  int *ids = plan.placement.data(), *storage = ids + in + out;
  int64_t *sparse = extras.sparse ? extras.sparse : plan.zeros.data();
  void **indices = reinterpret_cast<void **>(sparse), **indptr = indices + in + out;
  int64_t *num_indices = sparse + 2 * (in + out), *num_indptr = num_indices + in + out;
  StreamsLoan streams;
  Workspace workspace(call, plan.host.alignment);

  auto enter = [&](auto entry, auto... head) {
    return entry(head..., plan.shapes, plan.ndims, call.data, plan.dtypes.data(), versions,
                 plan.devices.data(), ids, in,
                 plan.shapes + in, plan.ndims + in, call.data + in, plan.dtypes.data() + in,
                 versions + in, plan.devices.data(), ids, out,
                 Workspace::alloc_cpu, &workspace, Workspace::alloc_gpu, &workspace, extras.stream,
                 Workspace::alloc_sparse, &workspace, storage, storage + in,
                 indices, indices + in, indptr, indptr + in, num_indices, num_indices + in,
                 num_indptr, num_indptr + in, streams.get(), extras.gpu_random);
  };
  return workspace.explain(guarded(plan.host, [&] {
    for (int i = 0; call.to_zero && i < out; i++) {
      if (!extras.zero) std::memset(call.data[in + i], 0, call.to_zero[i]);
      else if (extras.zero(call.extras, call.data[in + i], call.to_zero[i])) return 0;
    }
    const MXShimEntries &entries = plan.host.library->entries;
    if (plan.mode == MXSHIM_STATELESS) {
      const Attrs &attrs = plan.attrs;
      return enter(entries._opCallFCompute, plan.token, attrs.keys(), attrs.values(), attrs.count);
    }
    return enter(entries._opCallFStatefulCompute, plan.mode == MXSHIM_STATE_FORWARD, instance);
  }));
}

int compute_on_new_state(const Plan &plan, MXShimCall &call) {
  State state{plan.host};
  if (const int status = construct(plan, state)) {
    call.failed_in = MXSHIM_IN_CREATOR;
    return status;
  }
  const int computed = allocating([&] { return compute(plan, state.instance, call); });
  const int destroyed = destruct(state);
  if (!destroyed) return computed;
  call.failed_in = MXSHIM_IN_DESTRUCTOR;
  return destroyed;
}

int invoke(const MXShimPlan *head, MXShimOwner *owner, MXShimCall *call) {
  const Plan &plan = *static_cast<const Plan *>(head);
  if (plan.mode != MXSHIM_STATELESS && !owner) return compute_on_new_state(plan, *call);
  Turn turn(owner);
  if (turn.status) return mxshim_fail(turn.status, nullptr);
  void *instance = owner ? static_cast<State *>(turn.pointer)->instance : nullptr;
  return allocating([&] { return compute(plan, instance, *call); });
}

int create_state(const MXShimPlan *head, MXShimOwner **owner) {
  return allocating([&] {
    const Plan &plan = *static_cast<const Plan *>(head);
    auto state = std::make_unique<State>(State{plan.host});
    if (const int status = construct(plan, *state)) return status;
    const int kind = std::strcmp(plan.device, "gpu") ? MXSHIM_KIND_STATE : MXSHIM_KIND_GPU_STATE;
    *owner = mxshim_owner_new(kind, state.get(), destroy_state);
    if (!*owner) {
      destruct(*state);
      throw std::bad_alloc();
    }
    state.release();
    return +MXSHIM_OK;
  });
}

void plan_free(MXShimPlan *plan) { delete static_cast<Plan *>(plan); }

}  // namespace
}  // namespace mxshim

const MXShimCall *mxshim_call_of(MXShimAlloc alloc_cpu, void *cpu_context) {
  using mxshim::Workspace;
  return alloc_cpu == Workspace::alloc_cpu ? &static_cast<Workspace *>(cpu_context)->call : nullptr;
}

uintptr_t mxshim_api(void) {
  static const MXShimApi api = {
      mxshim::invoke,      mxshim::create_state,   mxshim::plan_free, mxshim_owner_new,
      mxshim_owner_close,  mxshim_owner_is_closed, mxshim_owner_free, mxshim_settle,
      mxshim_failure_take, mxshim_failure_set,     mxshim_gate_enter, mxshim_gate_leave,
  };
  return reinterpret_cast<uintptr_t>(&api);
}

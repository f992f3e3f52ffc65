/* Runs the operators of examples/ops.cc from C, with no Python and no MXNet.
 *
 *     mxshim build examples/ops.cc -o libops.so
 *     include=$(python -c "import mxshim; print(mxshim.get_include())")
 *     library=$(python -c "import mxshim; print(mxshim.get_library())")
 *     cc examples/host.c -I"$include" "$library" -Wl,-rpath,"$(dirname "$library")" -o host
 *     ./host ./libops.so
 */
#include <mxshim/host.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int status) {
  if (status == MXSHIM_OK) return;
  const MXShimFault *fault = mxshim_fault();
  fprintf(stderr, "%s in %s: %s\n", mxshim_status_name(status),
          fault->phase ? fault->phase : "loading", fault->detail ? fault->detail : "no detail");
  exit(1);
}

static const MXShimOp *find(const MXShimLibrary *library, const char *name) {
  const MXShimOp *op = mxshim_op_named(library, name);
  if (op) return op;
  fprintf(stderr, "the library has no operator %s\n", name);
  exit(1);
}

static void stateless(const MXShimOp *rms_norm) {
  alignas(16) float x[] = {3, 4, 1, 1}, weight[] = {1, 2}, y[4];
  const MXShimSpec inputs[] = {{(int64_t[]){2, 2}, 2, MXSHIM_FLOAT32},
                               {(int64_t[]){2}, 1, MXSHIM_FLOAT32}};
  MXShimPlan *plan;
  check(mxshim_infer(rms_norm, "eps\0" "1e-5", 1, inputs, 2, NULL, &plan));
  check(mxshim_run(plan, NULL, (void *[]){x, weight, y}));
  const MXShimSpec output = mxshim_output(plan, 0);
  printf("rms_norm, %d by %d: %.3f %.3f %.3f %.3f\n", (int)output.shape[0], (int)output.shape[1],
         y[0], y[1], y[2], y[3]);
  mxshim_plan_free(plan);
}

static void stateful(const MXShimOp *moving_average) {
  const MXShimSpec input = {(int64_t[]){2}, 1, MXSHIM_FLOAT32};
  MXShimPlan *plan;
  MXShimOwner *state;
  check(mxshim_infer(moving_average, "decay\0" "0.5", 1, &input, 1, NULL, &plan));
  check(mxshim_state_new(plan, 0, &state));
  for (int step = 0; step < 3; step++) {
    alignas(16) float x[] = {step ? 4 : 0, step ? 0 : 8}, y[2];
    check(mxshim_run(plan, state, (void *[]){x, y}));
    printf("moving_average after %g %g: %g %g\n", x[0], x[1], y[0], y[1]);
  }
  check(mxshim_owner_free(state));
  mxshim_plan_free(plan);
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s ./libops.so\n", argv[0]);
    return 2;
  }
  MXShimLibrary *library;
  check(mxshim_load(argv[1], -1, &library));
  const MXShimOp *op;
  for (int index = 0; (op = mxshim_op_at(library, index)); index++) {
    printf("operator %s\n", mxshim_op_name(op));
  }
  stateless(find(library, "rms_norm"));
  stateful(find(library, "moving_average"));
  return 0;
}

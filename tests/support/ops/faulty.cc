// Operators that fail on request: `at` names the function, and `how` the manner.
#include "common.h"

struct Oddity {};

static MXReturnValue misbehave(const Attrs &attrs, const char *here) {
  if (!attrs.count("at") || attrs.at("at") != here) return MX_SUCCESS;
  const std::string &how = attrs.at("how");
  if (attrs.count("say")) SAY << attrs.at("say");
  if (how == "std") throw std::invalid_argument("bad value");
  if (how == "int") throw 42;
  if (how == "text") throw "plain text";
  if (how == "struct") throw Oddity();
  return how == "fail" ? MX_FAIL : MX_SUCCESS;
}

static MXReturnValue parse(const Attrs &attrs, int *inputs, int *outputs) {
  if (!attrs.count("no_arity")) arity<1, 1>(attrs, inputs, outputs);
  return misbehave(attrs, "parseAttrs");
}
static MXReturnValue type(const Attrs &attrs, Codes *in, Codes *out) {
  out->at(0) = number(attrs, "dtype", in->at(0));
  return misbehave(attrs, "inferType");
}
static MXReturnValue storage(const Attrs &attrs, Codes *, Codes *out) {
  out->at(0) = number(attrs, "storage", kDefaultStorage);
  return misbehave(attrs, "inferSType");
}
static MXReturnValue shape(const Attrs &attrs, Shapes *in, Shapes *out) {
  out->at(0) = in->at(0);
  if (attrs.count("ndim")) out->at(0).assign(number(attrs, "ndim", 0), number(attrs, "dim", 1));
  return misbehave(attrs, "inferShape");
}
static MXReturnValue mutate(const Attrs &attrs, Codes *) {
  return misbehave(attrs, "mutateInputs");
}

static MXReturnValue run(const Attrs &attrs, const OpResource &res, const char *here) {
  MXSparse sparse;
  if (attrs.count("gpu_bytes")) res.alloc_gpu(8);
  if (attrs.count("sparse")) res.alloc_sparse(&sparse, 0, 1);
  return misbehave(attrs, here);
}
KERNEL(forward) { return run(attrs, res, "forward"); }
KERNEL(backward) { return run(attrs, res, "backward"); }

struct Faulty : CustomStatefulOp {
  explicit Faulty(const Attrs &attrs) : attrs(attrs) {}
  MXReturnValue Forward(Tensors *, Tensors *, const OpResource &res) override {
    return run(attrs, res, "forward");
  }
  MXReturnValue Backward(Tensors *, Tensors *, const OpResource &res) override {
    return run(attrs, res, "backward");
  }
  const Attrs attrs;
};
CREATOR(create) {
  if (!misbehave(attrs, "state creation")) return MX_FAIL;
  if (!attrs.count("no_state")) *state = new Faulty(attrs);
  return MX_SUCCESS;
}

#define FAULTY(name)                                                                \
  REGISTER_OP(name).setParseAttrs(parse).setInferType(type).setInferSType(storage) \
      .setInferShape(shape).setMutateInputs(mutate)
FAULTY(stateless).setForward(forward, "cpu").setBackward(backward, "cpu");
FAULTY(stateful).setCreateOpState(create, "cpu");
REGISTER_OP(no_inference).setForward(forward, "cpu");

// The same name as in sound.cc, with another meaning.
KERNEL(subtract) {
  EACH(i, out->at(0)) floats(out, 0)[i] = floats(in, 0)[i] - floats(in, 1)[i];
  return MX_SUCCESS;
}
FLOAT_OP(add, 2, 1).setForward(subtract, "cpu");

MXReturnValue initialize(int version) { return version < 20000 ? MX_SUCCESS : MX_FAIL; }

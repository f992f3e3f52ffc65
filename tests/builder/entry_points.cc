// Scenarios that call a library's entry points as a host would, and check what its kernels see.
// With -DLAUNCHER this is instead the program that loads that library and counts its allocations.
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#define CHECK(condition) \
  ((condition) ? void() : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _Exit(1)))

struct Heap {
  std::atomic<long> allocations, live_bytes;
};

#ifdef LAUNCHER
#include <dlfcn.h>
#include <malloc.h>

static Heap heap;

void *operator new(size_t size) {
  void *block = malloc(size);
  heap.allocations++;
  heap.live_bytes += malloc_usable_size(block);
  return block;
}

void operator delete(void *block) noexcept {
  heap.live_bytes -= malloc_usable_size(block);
  free(block);
}

void operator delete(void *block, size_t) noexcept { operator delete(block); }

int main(int, char **arguments) {
  void *library = dlopen(arguments[1], RTLD_NOW);
  CHECK(library);
  auto run = reinterpret_cast<void (*)(const char *, Heap *)>(dlsym(library, "run"));
  if (arguments[2] != std::string("dlclose")) {
    run(arguments[2], &heap);
  } else {
    std::thread([&] { run("changes", &heap), dlclose(library); }).join();
  }
  puts("passed");
}

#else
#include <algorithm>
#include <cerrno>
#include <cfenv>
#include <clocale>

#include "mxnet/lib_api.h"

using namespace mxnet::ext;
using Attrs = std::unordered_map<std::string, std::string>;
using Pairs = std::vector<std::pair<std::string, std::string>>;
using Tensors = std::vector<MXTensor>;
using Shapes = std::vector<std::vector<unsigned>>;
using Ints = std::vector<int>;

static Heap *heap;

// One side of a call, as the host lists it.
struct Side {
  std::vector<std::vector<int64_t>> dims;
  Shapes shapes;
  std::vector<void *> data, indices, indptr;
  std::vector<const char *> devices;
  std::vector<size_t> versions;
  std::vector<int64_t> indices_len, indptr_len;
  Ints ndims, types, ids, stypes;
  int count = 0;

  void add(std::mt19937 &random, int ndim) {
    static const char *names[] = {"cpu", "cpu", "cpu", "gpu", "gpu", "rocm", "cpu_pinned", ""};
    static int64_t memory[64];
    shapes.emplace_back();
    for (int i = 0; i < ndim; i++) shapes.back().push_back(i < 8 ? random() % 5 : 1);
    dims.emplace_back(shapes.back().begin(), shapes.back().end());
    for (auto *each : {&data, &indices, &indptr}) each->push_back(memory + random() % 64);
    for (auto *each : {&indices_len, &indptr_len}) each->push_back(random() % 9);
    devices.push_back(names[random() % 8]);
    versions.push_back(random());
    ndims.push_back(ndim);
    types.push_back(random() % 7);
    ids.push_back(random() % 3);
    stypes.push_back(random() % 2 ? 0 : random() % 3);
    count++;
  }

  void check(Tensors &tensors) const {
    CHECK(int(tensors.size()) == count);
    for (int i = 0; i < count; i++) {
      MXTensor &got = tensors[i];
      const MXTensor wanted(stypes[i] ? got.data_ptr : data[i], dims[i], MXDType(types[i]),
                            versions[i], MXContext(devices[i], ids[i]), MXStorageType(stypes[i]));
      const DLTensor &a = got.dltensor, &b = wanted.dltensor;
      CHECK(got.isSame(wanted) && a.data == b.data && a.ndim == b.ndim);
      CHECK(a.shape == got.shape.data() && !a.strides && !a.byte_offset);
      CHECK(!memcmp(&a.ctx, &b.ctx, sizeof a.ctx) && !memcmp(&a.dtype, &b.dtype, sizeof a.dtype));
      if (!stypes[i]) continue;
      const MXSparse &parts = *got.data<MXSparse>();
      const bool csr = stypes[i] == kCSRStorage;
      int64_t length = indices_len[i];
      for (int axis = 1; !csr && axis < ndims[i]; axis++) length *= dims[i][axis];
      CHECK(parts.data == data[i] && parts.data_len == length);
      CHECK(parts.indices == indices[i] && parts.indices_len == indices_len[i]);
      CHECK(parts.indptr == (csr ? indptr[i] : nullptr));
      CHECK(parts.indptr_len == (csr ? indptr_len[i] : 0));
    }
  }
};

// A call whose kernels check their arguments, and then misbehave as `habits` says.
struct Case {
  enum Habit { kChanges = 1, kCastsAwayConst = 2, kThrows = 4, kNests = 8, kFails = 16 };
  enum { kAll = 31 };
  enum Entry { kParse, kType, kSType, kShape, kMutate, kCreate, kCompute, kState, kEntries };

  std::mt19937 random;
  int habits;
  Side in, out;
  Pairs attrs;
  bool reached = false, threw = false, failed = false;
  static thread_local Case *current;

  explicit Case(unsigned seed, int habits = 0) : random(seed), habits(habits) {
    for (Side *side : {&in, &out}) {
      for (int n = random() % (one_in(4) ? 12 : 3); n--;) side->add(random, random() % 4);
    }
    static const char *keys[] = {"a", "b", "ab", "", "a key that is too long to be stored inline"};
    for (int n = one_in(9) ? 20 : random() % 4; n--;) {
      const std::string value = std::string(one_in(4) ? 30 : random() % 3, 'v');
      attrs.emplace_back(n > 3 ? "k" + std::to_string(n) : keys[random() % 5],
                         value + (one_in(2) ? "" : one_in(2) ? "1" : "2"));
    }
  }

  bool one_in(unsigned n) { return random() % n == 0; }
  bool does(Habit habit) { return habits & habit && one_in(2); }

  void check(const Attrs &got) const {
    Attrs wanted;
    for (const auto &each : attrs) wanted[each.first] = each.second;
    CHECK(Pairs(got.begin(), got.end()) == Pairs(wanted.begin(), wanted.end()));
  }

  // The arguments are checked again after a nested call, which must leave them alone.
  void check_twice(const std::function<void()> &check_arguments) {
    check_arguments();
    if (does(kNests)) Case(random(), habits).call(random() % kEntries);
    check_arguments();
    reached = true;
  }

  MXReturnValue finish(const Attrs *given) {
    if (given && does(kCastsAwayConst)) spoil(const_cast<Attrs &>(*given));
    if ((threw = does(kThrows))) throw 42;
    return (failed = does(kFails)) ? MX_FAIL : MX_SUCCESS;
  }

  void spoil(Attrs &map) {
    const Pairs old(map.begin(), map.end());
    switch (old.empty() ? 0 : random() % 6) {
      case 0: map["b"] = "default"; break;
      case 1: Attrs().swap(map); break;
      case 2: map.begin()->second.push_back('\0'); break;
      case 3: map.rehash(97); break;
      case 4: map.erase(map.begin()), map["ab"] = "1"; break;
      default: map.erase(old.back().first), map.insert(old.back());
    }
  }

  void spoil(Tensors &tensors, Tensors &others) {
    for (MXTensor &each : tensors) {
      if (each.stype) memset(each.data_ptr, 1, sizeof(MXSparse));
      each.stype = kDefaultStorage;
      each.shape.assign(random() % 5, 7);
      each.ctx = one_in(2) ? MXContext::GPU(9) : MXContext("a device with a very long name", 9);
      memset(&each.dltensor, 1, sizeof each.dltensor);
    }
    if (one_in(4)) tensors.swap(others);
    if (one_in(4)) tensors.clear();
    if (one_in(4)) Tensors(random() % 12).swap(tensors);  // whose dtypes are invalid
  }

  static MXReturnValue parse(const Attrs &attrs, int *inputs, int *outputs) {
    Case &c = *current;
    c.check_twice([&] { c.check(attrs); });
    *inputs = c.in.count, *outputs = c.out.count;
    return c.finish(&attrs);
  }

  static MXReturnValue infer_codes(const Attrs &attrs, Ints *in, Ints *out) {
    Case &c = *current;
    c.check_twice([&] {
      c.check(attrs);
      CHECK(*in == c.in.types && *out == Ints(c.out.count, -1));
    });
    *in = c.in.ids, *out = c.out.types;
    if (c.does(kChanges)) in->push_back(5), out->resize(20, 5);
    return c.finish(&attrs);
  }

  static MXReturnValue infer_shapes(const Attrs &attrs, Shapes *in, Shapes *out) {
    Case &c = *current;
    c.check_twice([&] {
      c.check(attrs);
      CHECK(*in == c.in.shapes && *out == Shapes(c.out.count));
    });
    for (auto &shape : *in) shape.push_back(6);
    *out = c.out.shapes;
    if (c.does(kChanges)) in->push_back({5}), out->resize(20, {5});
    return c.finish(&attrs);
  }

  static MXReturnValue mutate(const Attrs &attrs, Ints *indices) {
    Case &c = *current;
    c.check_twice([&] { c.check(attrs), CHECK(indices->empty()); });
    *indices = c.in.ids;
    return c.finish(&attrs);
  }

  static MXReturnValue create(const Attrs &attrs, const MXContext &ctx, const Shapes &shapes,
                              const Ints types, CustomStatefulOp **state) {
    Case &c = *current;
    c.check_twice([&] { c.check(attrs), CHECK(shapes == c.in.shapes && types == c.in.types); });
    CHECK(ctx.dev_type == "gpu" && ctx.dev_id == 3);
    *state = reinterpret_cast<CustomStatefulOp *>(&c);
    return c.finish(&attrs);
  }

  MXReturnValue run(const Attrs *attrs, Tensors *inputs, Tensors *outputs, const OpResource &res) {
    check_twice([&] {
      if (attrs) check(*attrs);
      in.check(*inputs), out.check(*outputs);
    });
    MXSparse parts;
    res.alloc_sparse(&parts, 0, 0);
    CHECK(res.alloc_cpu(0) == &in && res.alloc_gpu(0) == &out.count && parts.data == &out);
    CHECK(res.get_cuda_stream() == &habits && res.get_cpu_rand_states() == &random);
    CHECK(static_cast<void *>(res.get_gpu_rand_states()) == &reached);
    if (does(kChanges)) spoil(*inputs, *outputs), spoil(*outputs, *inputs);
    return finish(attrs);
  }

  static MXReturnValue compute(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &r) {
    return current->run(&attrs, in, out, r);
  }

  struct State : CustomStatefulOp {
    int direction = -1;
    MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &res) override {
      return direction = 1, current->run(nullptr, in, out, res);
    }
    MXReturnValue Backward(Tensors *in, Tensors *out, const OpResource &res) override {
      return direction = 0, current->run(nullptr, in, out, res);
    }
  };

  static Shapes take(unsigned **dims, int *ndims, int count) {
    Shapes shapes;
    for (int i = 0; i < count; i++) {
      shapes.emplace_back(dims[i], dims[i] + ndims[i]);
      _opCallFree(dims[i]);
    }
    _opCallFree(dims), _opCallFree(ndims);
    return shapes;
  }

  int enter(int entry, const char **keys, const char **values) {
    const int n = attrs.size();
    std::vector<const int64_t *> in_dims, out_dims;
    std::vector<unsigned *> shapes;
    for (auto &each : in.dims) in_dims.push_back(each.data());
    for (auto &each : out.dims) out_dims.push_back(each.data());
    for (auto &each : in.shapes) shapes.push_back(each.data());
    xpu_malloc_t cpu = [](void *context, int) { return context; };
    xpu_malloc_t gpu = [](void *side, int) -> void * { return &static_cast<Side *>(side)->count; };
    sparse_malloc_t sparse = [](void *context, int, int, int, void **data, int64_t **, int64_t **) {
      *data = context;
    };
#define SIDE(s) \
  s##_dims.data(), s.ndims.data(), s.data.data(), s.types.data(), s.versions.data(), \
      s.devices.data(), s.ids.data(), s.count
#define BOTH(field) in.field.data(), out.field.data()
#define OPERANDS \
  SIDE(in), SIDE(out), cpu, &in, gpu, &out, &habits, sparse, &out, BOTH(stypes), BOTH(indices), \
      BOTH(indptr), BOTH(indices_len), BOTH(indptr_len), &random, &reached
    int status = 0;
    if (entry == kParse) {
      int inputs, outputs;
      status = _opCallParseAttrs(parse, keys, values, n, &inputs, &outputs);
      CHECK(inputs == in.count && outputs == out.count);
    } else if (entry == kType || entry == kSType) {
      Ints a = in.types, b(out.count, 9);
      status = (entry == kType ? _opCallInferType : _opCallInferSType)(
          infer_codes, keys, values, n, a.data(), in.count, b.data(), out.count);
      CHECK(status ? a == in.ids && b == out.types : a == in.types && b == Ints(out.count, 9));
    } else if (entry == kShape) {
      unsigned **a = nullptr, **b = nullptr;
      int *a_ndims, *b_ndims;
      status = _opCallInferShape(infer_shapes, keys, values, n, shapes.data(), in.ndims.data(),
                                 in.count, &a, &a_ndims, &b, &b_ndims, out.count);
      if (!status) return CHECK(!a && !b), status;
      if (does(kNests)) Case(random()).call(kShape);  // while the arrays are still in use
      Shapes longer = in.shapes;
      for (auto &shape : longer) shape.push_back(6);
      CHECK(take(a, a_ndims, in.count) == longer && take(b, b_ndims, out.count) == out.shapes);
    } else if (entry == kMutate) {
      int *indices = nullptr, count = 0;
      status = _opCallMutateInputs(mutate, keys, values, n, &indices, &count);
      CHECK(Ints(indices, indices + count) == (status ? in.ids : Ints()));
      _opCallFree(indices);
    } else if (entry == kCreate) {
      void *state;
      status = _opCallCreateOpState(create, keys, values, n, "gpu", 3, shapes.data(),
                                    in.ndims.data(), in.count, in.types.data(), &state);
      CHECK(state == this);
    } else if (entry == kCompute) {
      status = _opCallFCompute(compute, keys, values, n, OPERANDS);
    } else {
      State state;
      const int direction = one_in(2);
      status = _opCallFStatefulCompute(direction, &state, OPERANDS);
      CHECK(state.direction == direction);
    }
    return status;
  }

  void call(int entry) {
    // Short texts go at the same addresses in call after call.
    char buffers[40][64];
    std::vector<const char *> keys, values;
    size_t used = 0;
    auto place = [&](const std::string &text) -> const char * {
      return used < 40 && text.size() < 64 ? strcpy(buffers[used++], text.c_str()) : text.c_str();
    };
    for (auto &each : attrs) keys.push_back(place(each.first));
    for (auto &each : attrs) values.push_back(place(each.second));
    Case *outer = current;
    current = this;
    reached = false;
    try {
      const int status = enter(entry, keys.data(), values.data());
      CHECK(!threw && status == !failed);
    } catch (int) {
      CHECK(threw);
    }
    CHECK(reached);
    current = outer;
  }

  void call_all() {
    for (int entry = 0; entry < kEntries; entry++) call(entry);
  }
};
thread_local Case *Case::current;

static void exercise(int habits, unsigned first = 0, unsigned count = 600) {
  for (unsigned seed = first; seed < first + count; seed++) Case(seed, habits).call_all();
}

static void on_threads() {
  std::vector<std::thread> threads;
  for (int i = 0; i < 6; i++) threads.emplace_back(exercise, Case::kAll, 1000 * i, 100);
  for (auto &each : threads) each.join();
}

static void invalid_dtype() {
  for (unsigned seed = 0; seed < 50; seed++) {
    Case bad(seed);
    bad.out.add(bad.random, 1);
    bad.out.types.back() = 7;
    try {
      bad.call(Case::kCompute);
      CHECK(!"thrown");
    } catch (const std::runtime_error &error) {
      CHECK(!bad.reached && strstr(error.what(), "dtype flag: 7"));
    }
    exercise(0, seed, 2);
  }
}

// Calls come from a thread_local's destructor and from a later key's, both as a thread's first
// calls and as its last, and then from an atexit handler.
static void teardown() {
  struct Late {
    ~Late() { exercise(0, 0, 5); }
  };
  exercise(0, 0, 5);
  pthread_key_t key;
  CHECK(!pthread_key_create(&key, [](void *) { exercise(0, 0, 5); }));
  const long before = heap->live_bytes;
  for (int style = 0; style < 4; style++) {
    std::thread([=] {
      if (style & 1) {
        static thread_local Late late;
      }
      pthread_setspecific(key, heap);
      if (style & 2) exercise(0, 0, 5);
    }).join();
    CHECK(heap->live_bytes == before);
  }
  atexit([] { exercise(0, 0, 5); });
}

static void thread_memory() {
  const long before = heap->live_bytes;
  std::thread([=] {
    exercise(Case::kAll, 0, 50);
    CHECK(heap->live_bytes > before + 2000);
  }).join();
  CHECK(heap->live_bytes == before);
}

static void message_memory() {
  long before = 0;
  for (int i = 0; i < 5000; i++) {
    if (i == 2000) before = heap->live_bytes;
    MX_ERROR_MSG << "number " << 10000 + i;
    const char *text;
    CHECK(_msgSize() == i + 1);
    _msgGet(i, &text);
    CHECK(std::string(text).substr(strlen(text) - 15) == "]: number " + std::to_string(10000 + i));
  }
  CHECK(heap->live_bytes < before + 10000);
  const char *dropped, *kept;
  _msgGet(5000 - 1025, &dropped), _msgGet(5000 - 1024, &kept);
  CHECK(!*dropped && strstr(kept, "number 13976"));
}

static void huge_calls() {
  for (int what = 0; what < 6; what++) {
    Case usual(1);
    usual.attrs = {{"a", "1"}};
    usual.call_all();
    const long before = heap->live_bytes;
    for (int entry = 0; entry < Case::kEntries; entry++) {
      usual.call(entry);
      {
        Case huge = usual;
        for (int i = 0; what == 0 && i < 5000; i++) huge.in.add(huge.random, 1);
        for (int i = 0; what == 1 && i < 5000; i++) huge.attrs.emplace_back(std::to_string(i), "");
        if (what == 2) huge.in.add(huge.random, 20000), huge.out.add(huge.random, 20000);
        if (what == 3) huge.attrs[0].second.assign(100000, 'v');
        if (what == 4) huge.attrs[0].first.assign(100000, 'k');
        for (int i = 0; what == 5 && i < 5000; i++) huge.out.add(huge.random, 1);
        huge.call(entry);
      }
      CHECK(heap->live_bytes < before + 10000);
    }
  }
}

// Three operators take turns, with a new value and a new shape each time.
static void no_allocations() {
  const char *keys[] = {"alpha", "beta", "gamma"}, *cpu[] = {"cpu", "cpu", "cpu"};
  char text[] = "0";
  const char *values[] = {text, text, text};
  int64_t size = 0;
  unsigned length = 0, *lengths[] = {&length, &length}, **a, **b;
  const int64_t *dims[] = {&size, &size, &size};
  void *data[3] = {};
  int ones[] = {1, 1, 1}, zeros[3] = {}, result[2], *a_ndims, *b_ndims;
  size_t versions[3] = {};
  auto parse = [](const Attrs &, int *, int *) { return MX_SUCCESS; };
  auto type = [](const Attrs &, Ints *, Ints *) { return MX_SUCCESS; };
  auto shape = [](const Attrs &, Shapes *in, Shapes *out) { return *out = *in, MX_SUCCESS; };
  auto kernel = [](const Attrs &, Tensors *, Tensors *, const OpResource &) { return MX_SUCCESS; };
  long before = 0;
  for (int round = 0; round < 30; round++, size++, length++, text[0]++) {
    const int n = 1 + round % 3;
    if (round == 3) before = heap->allocations;
    _opCallParseAttrs(parse, keys, values, n, result, result + 1);
    _opCallInferType(type, keys, values, n, zeros, 2, result, 2);
    _opCallInferShape(shape, keys, values, n, lengths, ones, 2, &a, &a_ndims, &b, &b_ndims, 2);
    CHECK(b[1][0] == length);
    for (void *each : std::initializer_list<void *>{a[0], a[1], b[0], b[1], a, b, a_ndims, b_ndims})
      _opCallFree(each);
    _opCallFCompute(kernel, keys, values, n, dims, ones, data, zeros, versions, cpu, zeros, n, dims,
                    ones, data, zeros, versions, cpu, zeros, 1, 0, 0, 0, 0, 0, 0, 0, zeros, zeros,
                    0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
  }
  CHECK(heap->allocations == before);
}

// The library's strtof and strtod are held to strtof_l and strtod_l, which are always libc's.
template <class Float>
static void same_as_libc(const std::string &text, Float (*ours)(const char *, char **),
                         Float (*libc)(const char *, char **, locale_t), locale_t locale) {
  char *end, *wanted_end;
  errno = 0;
  const Float got = ours(text.c_str(), &end);
  const int error = errno;
  errno = 0;
  const Float wanted = libc(text.c_str(), &wanted_end, locale);
  const bool same = !memcmp(&got, &wanted, sizeof got) && end == wanted_end && error == errno;
  if (!same) fprintf(stderr, "'%s': %a, not %a\n", text.c_str(), double(got), double(wanted));
  CHECK(same);
}

static void decimals(locale_t locale, int count) {
  auto check = [=](const std::string &text) {
    same_as_libc<float>(text, strtof, strtof_l, locale);
    same_as_libc<double>(text, strtod, strtod_l, locale);
  };
  for (const char *text :
       {"", "-", ".", "0", "-0", "-0.0", "1.", ".5", "+1", " 1", "1 ", "1,5", "1.5.2", "0x10", "1e",
        "1e-", "1e-5", "1e-05", "1e-055", "1e-19", "1e-20", "1e+05", "1e-99", "1e999", "inf", "nan",
        "9999999999999999999", "18446744073709551616", "0.99999999", "0.99999999999999999"}) {
    check(text);
  }
  std::mt19937_64 random(0);
  while (count--) {
    std::string text;
    for (int n = 1 + random() % 21; n--;) text += char('0' + random() % 10);
    if (random() % 4) text.insert(random() % (text.size() + 1), ".");
    if (random() % 4 == 0) text += "e-" + std::to_string(100 + random() % 22).substr(1);
    if (random() % 16 == 0) text[random() % text.size()] = "-+.,e x"[random() % 7];
    check(random() % 2 ? text : "-" + text);
    // A tie between two neighbours is an odd number of one more bit, times a power of two.
    const int bits = random() % 2 ? 25 : 54, places = random() % (bits == 25 ? 16 : 4);
    uint64_t tie = random() >> (64 - bits) | uint64_t(1) << (bits - 1) | 1;
    for (int i = 0; i < places; i++) tie *= 5;
    if (!places) tie <<= random() % (64 - bits);
    for (int nudge : {-1, 0, 1}) {
      text = std::to_string(tie + nudge);
      check(text.insert(text.size() - places, "."));
    }
  }
}

static void decimals_in_every_mode() {
  const locale_t c = newlocale(LC_ALL_MASK, "C", nullptr);
  for (int mode : {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO, FE_TONEAREST}) {
    fesetround(mode);
    decimals(c, mode == FE_TONEAREST ? 100000 : 2000);
  }
}

static void decimals_with_a_comma() {
  CHECK(setlocale(LC_NUMERIC, "comma") && std::stof("1.5") == 1 && std::stof("1,5") == 1.5f);
  const locale_t comma = duplocale(LC_GLOBAL_LOCALE);
  decimals(comma, 2000);
  setlocale(LC_NUMERIC, "C");
  uselocale(comma);
  decimals(comma, 2000);
}

extern "C" void run(const char *scenario, Heap *counts) {
  static const std::map<std::string, void (*)()> scenarios = {
      {"plain", [] { exercise(0); }},
      {"changes", [] { exercise(Case::kChanges); }},
      {"const_cast", [] { exercise(Case::kCastsAwayConst, 0, 3000); }},
      {"failures", [] { exercise(Case::kChanges | Case::kThrows | Case::kFails); }},
      {"nesting", [] { exercise(Case::kNests); }},
      {"threads", on_threads},
      {"invalid_dtype", invalid_dtype},
      {"teardown", teardown},
      {"thread_memory", thread_memory},
      {"message_memory", message_memory},
      {"huge_calls", huge_calls},
      {"no_allocations", no_allocations},
      {"decimals", decimals_in_every_mode},
      {"comma", decimals_with_a_comma}};
  heap = counts;
  scenarios.at(scenario)();
}

// Two operators for real hosts: `scale` multiplies by `factor`, and `tally` sums over its calls.
static MXReturnValue one_to_one(const Attrs &, int *inputs, int *outputs) {
  *inputs = *outputs = 1;
  return MX_SUCCESS;
}

template <class T>
static MXReturnValue like_input(const Attrs &, std::vector<T> *in, std::vector<T> *out) {
  *out = *in;
  return MX_SUCCESS;
}

static MXReturnValue scale(const Attrs &attrs, Tensors *in, Tensors *out, const OpResource &) {
  const float factor = std::stof(attrs.at("factor")), *x = in->at(0).data<float>();
  for (int i = 0; i < in->at(0).size(); i++) out->at(0).data<float>()[i] = factor * x[i];
  in->clear();
  return MX_SUCCESS;
}

struct Tally : CustomStatefulOp {
  explicit Tally(float start) : total(start) {}
  MXReturnValue Forward(Tensors *in, Tensors *out, const OpResource &) override {
    *out->at(0).data<float>() = total += *in->at(0).data<float>();
    return MX_SUCCESS;
  }
  float total;
};

#define UNARY(name) \
  REGISTER_OP(name).setParseAttrs(one_to_one).setInferType(like_input).setInferShape(like_input)
UNARY(scale).setForward(scale, "cpu").setBackward(scale, "cpu").setMutateInputs(
    [](const Attrs &, Ints *) { return MX_SUCCESS; });
UNARY(tally).setCreateOpState(
    [](const Attrs &attrs, const MXContext &, const Shapes &, Ints, CustomStatefulOp **state) {
      *state = CustomStatefulOp::create<Tally>(std::stof(attrs.at("start")));
      return MX_SUCCESS;
    },
    "cpu");

MXReturnValue initialize(int) { return MX_SUCCESS; }
#endif

// C cannot catch what libtorch throws. Gives 0, or -1 if `function` threw.
extern "C" int call_catching(void (*function)(void *const *, void *), void *const *first,
                             void *second) {
  try {
    function(first, second);
    return 0;
  } catch (...) {
    return -1;
  }
}

// C cannot catch what libtorch throws for a tensor that DLPack cannot describe. That gives -1.
extern "C" int describe_catching(void (*describe)(void *const *, void *, bool), void *const *tensor,
                                 void *dl_tensor) {
  try {
    describe(tensor, dl_tensor, false);
    return 0;
  } catch (...) {
    return -1;
  }
}

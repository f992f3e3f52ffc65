// The frame of containers that each thread keeps, and how a call borrows it.
#pragma once

#include <pthread.h>

#include <atomic>

#include "attributes.h"
#include "inference.h"
#include "tensors.h"

namespace mxshim_sdk {
namespace {

struct Frame {
  bool busy = false;
  bool kept = false;  // a thread's key points to this frame
  KeptTensors inputs, outputs;
  std::vector<int> in_codes, out_codes;
  std::vector<Shape> in_shapes, out_shapes;
  KeptMaps maps;
};

// A pthread key, unlike a thread_local object, still works during a thread's teardown: its
// destructor runs after theirs, and again if a later call makes a new frame. exit() leaves it
// alone. The library is linked with `-z nodelete`, so the destructor outlives a dlclose.
std::atomic<int> frame_key(-1);

void create_frame_key() {
  pthread_key_t key;
  if (pthread_key_create(&key, [](void *frame) { delete static_cast<Frame *>(frame); })) return;
  // A process has 1,024 keys, and one that loads library after library must not run out.
  if (key >= 512) {
    pthread_key_delete(key);
  } else {
    frame_key.store(key, std::memory_order_release);
  }
}

// Borrows the thread's frame. A nested call finds it busy, and gets one for that call alone.
class FrameLoan {
 public:
  MXSHIM_INLINE FrameLoan() {
    const int key = frame_key.load(std::memory_order_acquire);
    frame_ = MXSHIM_RARELY(key < 0) ? nullptr : static_cast<Frame *>(pthread_getspecific(key));
    if (MXSHIM_RARELY(!frame_ || frame_->busy)) frame_ = create(/*keep=*/!frame_);
    frame_->busy = true;
  }

  MXSHIM_INLINE ~FrameLoan() {
    frame_->busy = false;
    frame_->maps.trim();
    if (MXSHIM_RARELY(!frame_->kept)) destroy(frame_);
  }

  Frame *operator->() { return frame_; }

  MXSHIM_INLINE const Attrs &attrs(Texts keys, Texts values, int count) {
    return frame_->maps.get(keys, values, count);
  }

 private:
  static MXSHIM_COLD Frame *create(bool keep) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_frame_key);
    const int key = frame_key.load(std::memory_order_acquire);
    Frame *frame = new Frame;
    frame->kept = keep && key >= 0 && !pthread_setspecific(key, frame);
    return frame;
  }

  static MXSHIM_COLD void destroy(Frame *frame) noexcept { delete frame; }

  Frame *frame_;
};

}  // namespace
}  // namespace mxshim_sdk

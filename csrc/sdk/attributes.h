// The attribute maps that a thread keeps between calls.
#pragma once

#include "common.h"

namespace mxshim_sdk {
namespace {

using Attrs = std::unordered_map<std::string, std::string>;

// The order of a new map depends only on the sequence of its keys. So a kept map serves just the
// sequence that built it, and only its values are ever rewritten.
class KeptMap {
 public:
  Attrs map;

  // Updates the values, or returns false if the map does not fit these keys. A kernel can cast
  // away const, so this walks the map itself and holds no pointers into it.
  MXSHIM_INLINE bool update(Texts keys, Texts values, size_t count, bool *grew) {
    if (map.size() != count || count_ != count) return false;
    const Position *position = order_.data();
    for (auto &entry : map) {
      if (!position->holds(entry.first, keys[position->index])) return false;
      const char *value = values[position++->index];
      if (!same_text(entry.second, value)) {
        const size_t before = entry.second.capacity();
        bytes_ += entry.second.assign(value).capacity() - before;
        *grew |= oversized();
      }
    }
    return true;
  }

  __attribute__((noinline)) void rebuild(Texts keys, Texts values, size_t count) {
    clear();
    for (size_t i = 0; i < count; i++) {
      std::string key(keys[i]), value(values[i]);
      bytes_ += key.size() + value.size();
      map[std::move(key)] = std::move(value);
    }
    if (oversized() || map.size() != count) return;  // a map with a repeated key is not reused
    for (const auto &entry : map) {
      size_t index = count - 1;
      while (!same_text(entry.first, keys[index])) index--;
      order_.push_back(Position{entry.first, index});
    }
    count_ = count;
  }

  bool reusable() const { return count_; }
  bool oversized() const { return bytes_ > kMostText || map.size() > kMostItems; }

  __attribute__((noinline)) void clear() noexcept {
    count_ = bytes_ = 0;
    Attrs().swap(map);
    order_.clear();
  }

 private:
  // The key that the map had at one step of its iteration, and where the host listed it.
  struct Position {
    std::string key;
    size_t index;

    MXSHIM_INLINE bool holds(const std::string &in_map, const char *from_host) const {
      const size_t size = key.size();
      if (in_map.size() != size) return false;
      const char *ours = key.data(), *theirs = in_map.data();
      for (size_t i = 0; i < size; i++) {
        if (ours[i] != from_host[i] || ours[i] != theirs[i]) return false;
      }
      return !from_host[size];
    }
  };

  std::vector<Position> order_;
  size_t count_ = 0, bytes_ = 0;
};

// Several maps are kept, because a model calls several operators in turn.
class KeptMaps {
 public:
  MXSHIM_INLINE const Attrs &get(Texts keys, Texts values, int count) {
    if (count <= 0) {
      if (MXSHIM_RARELY(!empty_.empty())) release(empty_);
      return empty_;
    }
    return find(keys, values, count);
  }

  // Frees the maps that the call made too large to keep.
  MXSHIM_INLINE void trim() {
    if (MXSHIM_RARELY(grew_)) trim_all();
  }

 private:
  static constexpr unsigned kCount = 16;

  __attribute__((noinline)) const Attrs &find(Texts keys, Texts values, size_t count) {
    for (unsigned step = 0; step < kCount; step++) {
      const unsigned slot = (latest_ + step) % kCount;
      if (maps_[slot].update(keys, values, count, &grew_)) return maps_[latest_ = slot].map;
    }
    grew_ = true;
    KeptMap &kept = maps_[latest_ = built_ % kCount];
    kept.rebuild(keys, values, count);
    built_ += kept.reusable();  // maps that serve only once must not evict all the others
    return kept.map;
  }

  __attribute__((noinline)) void trim_all() noexcept {
    grew_ = false;
    for (KeptMap &kept : maps_) {
      if (kept.oversized()) kept.clear();
    }
  }

  bool grew_ = false;
  unsigned latest_ = 0, built_ = 0;
  Attrs empty_;
  KeptMap maps_[kCount];
};

}  // namespace
}  // namespace mxshim_sdk

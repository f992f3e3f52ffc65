// The messages of MX_ERROR_MSG. The SDK keeps every one for ever, which is a kilobyte for each call
// that a server rejects. This keeps the latest, under the numbers that the SDK would give them.
#pragma once

#include <atomic>
#include <climits>

#include "common.h"

namespace mxshim_sdk {
namespace {

constexpr unsigned kMostMessages = 1024;

// Items are reused and never freed, as a writer or a host may still point to one. There is no lock,
// which a fork could leave held.
template <class Item>
struct Ring {
  Item &add() {
    std::atomic<Item *> &slot = slots[count++ % kMostMessages];
    if (Item *old = slot) return *old = Item();
    return *(slot = new Item);
  }
  Item *find(unsigned index) const {
    const unsigned age = (count - 1 - index) & INT_MAX;
    return age < kMostMessages ? slots[index % kMostMessages].load() : nullptr;
  }

  std::atomic<unsigned> count;
  std::atomic<Item *> slots[kMostMessages];
};

Ring<std::stringstream> streams;
Ring<std::string> texts_read;
__thread std::stringstream *thread_stream;

// A message that has been dropped is empty.
std::stringstream &message_at(int index) {
  static std::stringstream &dropped = *new std::stringstream;
  std::stringstream *stream = streams.find(index);
  return stream ? *stream : dropped;
}

// This stands in for the SDK's vector, which holds pointers in MXNet 1.9 and streams in 2.0.
template <class Item>
struct MessageList {
  void emplace_back() { thread_stream = &streams.add(); }
  void push_back(std::stringstream *unused) { delete unused, emplace_back(); }
  int size() { return streams.count & INT_MAX; }
  Item &back() { return as_item(static_cast<Item *>(nullptr)); }
  Item &at(int index) { return thread_stream = &message_at(index), back(); }
  Item *begin() { return nullptr; }  // The SDK's destructor must find nothing to delete.
  Item *end() { return nullptr; }

 private:
  static std::stringstream &as_item(std::stringstream *) { return *thread_stream; }
  static std::stringstream *&as_item(std::stringstream **) { return thread_stream; }
};

template <class Item>
MessageList<Item> instead_of(const std::vector<Item> &) {
  return {};
}

}  // namespace
}  // namespace mxshim_sdk

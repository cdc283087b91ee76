// Counts of the tokens that followed each context, in an open-addressing hash table.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace pointrft {

struct Continuation {
  int32_t token_id;
  int32_t count;
};

// Its continuations are sorted by descending count, then by token id. That order depends on the counts alone,
// so a table that was rebuilt from a checkpoint drafts what the original one did.
struct ContextEntry {
  uint64_t key = 0;  // a hash of the context; 0 marks an empty slot
  int32_t total_count = 0;
  int32_t size = 0;
  Continuation single{};
  std::unique_ptr<Continuation[]> overflow;  // replaces `single` once there is a second continuation

  Continuation* data() { return overflow ? overflow.get() : &single; }
  const Continuation* data() const { return overflow ? overflow.get() : &single; }
};

class NgramTable {
 public:
  NgramTable() : slots_(kMinSlots) {}

  void increment(uint64_t key, int32_t token_id);
  // Undoes an earlier `increment`.
  void decrement(uint64_t key, int32_t token_id);

  const ContextEntry* find(uint64_t key) const {
    const ContextEntry& entry = slots_[probe(key)];
    return entry.key ? &entry : nullptr;
  }
  void prefetch(uint64_t key) const { __builtin_prefetch(&slots_[get_home_slot(key)]); }
  size_t count_bytes() const;

 private:
  static constexpr size_t kMinSlots = 1024;

  size_t get_home_slot(uint64_t key) const { return (key >> 20) & (slots_.size() - 1); }
  // The slot that holds `key`, or the empty slot for it.
  size_t probe(uint64_t key) const {
    size_t slot = get_home_slot(key);
    while (slots_[slot].key && slots_[slot].key != key) slot = (slot + 1) & (slots_.size() - 1);
    return slot;
  }
  void grow();
  void erase(size_t slot);

  std::vector<ContextEntry> slots_;
  size_t entry_count_ = 0;
};

}  // namespace pointrft

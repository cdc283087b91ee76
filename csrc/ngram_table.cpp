#include "ngram_table.h"

#include <algorithm>
#include <stdexcept>

namespace pointrft {
namespace {

bool ranks_before(Continuation left, Continuation right) {
  return left.count != right.count ? left.count > right.count : left.token_id < right.token_id;
}

Continuation* find_continuation(ContextEntry& entry, int32_t token_id) {
  return std::find_if(entry.data(), entry.data() + entry.size,
                      [&](Continuation continuation) { return continuation.token_id == token_id; });
}

}  // namespace

void NgramTable::increment(uint64_t key, int32_t token_id) {
  if (2 * entry_count_ >= slots_.size()) grow();
  ContextEntry& entry = slots_[probe(key)];
  entry_count_ += !entry.key;
  entry.key = key;
  ++entry.total_count;
  const auto index = find_continuation(entry, token_id) - entry.data();
  if (index == entry.size) {
    // The capacity is at least the size rounded up to a power of two.
    if (entry.size && !(entry.size & (entry.size - 1))) {
      auto larger = std::make_unique<Continuation[]>(2 * entry.size);
      std::copy_n(entry.data(), entry.size, larger.get());
      entry.overflow = std::move(larger);
    }
    entry.data()[entry.size++] = {token_id, 0};
  }
  Continuation* changed = entry.data() + index;
  ++changed->count;
  std::rotate(std::upper_bound(entry.data(), changed, *changed, ranks_before), changed, changed + 1);
}

void NgramTable::decrement(uint64_t key, int32_t token_id) {
  const size_t slot = probe(key);
  ContextEntry& entry = slots_[slot];
  Continuation *changed = find_continuation(entry, token_id), *end = entry.data() + entry.size;
  if (changed == end) throw std::invalid_argument("cannot remove an n-gram that was never added");
  if (--entry.total_count == 0) return erase(slot);
  entry.size -= --changed->count == 0;
  std::rotate(changed, changed + 1, std::lower_bound(changed + 1, end, *changed, ranks_before));
}

size_t NgramTable::count_bytes() const {
  size_t byte_count = slots_.size() * sizeof(ContextEntry);
  for (const ContextEntry& entry : slots_)
    if (entry.overflow) byte_count += 2 * entry.size * sizeof(Continuation);
  return byte_count;
}

void NgramTable::grow() {
  std::vector<ContextEntry> previous(2 * slots_.size());
  slots_.swap(previous);
  for (ContextEntry& entry : previous)
    if (entry.key) slots_[probe(entry.key)] = std::move(entry);
}

// Backward-shift deletion, which leaves no tombstone.
void NgramTable::erase(size_t slot) {
  const size_t mask = slots_.size() - 1;
  for (size_t next = (slot + 1) & mask; slots_[next].key; next = (next + 1) & mask) {
    if (((next - get_home_slot(slots_[next].key)) & mask) < ((next - slot) & mask)) continue;
    slots_[slot] = std::move(slots_[next]);
    slot = next;
  }
  slots_[slot] = {};
  --entry_count_;
}

}  // namespace pointrft

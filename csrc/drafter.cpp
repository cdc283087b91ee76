#include "drafter.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace pointrft {
namespace {

using ContextKeys = std::array<uint64_t, kNumOrders>;

// Fills a context that reaches back past a response's first token.
constexpr int32_t kStartToken = -1;
// Continuations read from one context. The ten digits of a coordinate must fit.
constexpr int32_t kMaxContinuations = 12;
// A context is skipped if it adds less than this fraction of the lowest probability that can still be drafted.
constexpr float kMinContributionFraction = 0.125;
// Witten-Bell smoothing: a context with `total` occurrences and `size` distinct continuations passes
// escape * size / (total + escape * size) of its probability to the next one. The values, by context length,
// were fitted by maximum likelihood to Point-CoT traces that the `drafts` benchmark does not measure.
constexpr std::array<float, kNumOrders> kGroupEscape{0.35, 0.8, 1.6, 3.2, 7, 20};
constexpr std::array<float, kNumOrders> kSharedEscape{0.1, 5, 6.5, 10, 4, 6};

Context get_context(const TokenIds& token_ids, size_t end) {
  Context context;
  for (size_t age = 0; age < context.size(); ++age) context[age] = age < end ? token_ids[end - 1 - age] : kStartToken;
  return context;
}

ContextKeys hash_context(const Context& context) {
  ContextKeys keys;
  uint64_t hash = 0x243f6a8885a308d3;
  int32_t age = 0;
  for (size_t order = 0; order < kNumOrders; ++order) {
    for (; age < kContextLengths[order]; ++age) {
      hash = (hash ^ static_cast<uint32_t>(context[age])) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 29;
    }
    keys[order] = hash | 1;
  }
  return keys;
}

// Calls `update` on each n-gram that ends in token_ids[begin] .. token_ids[end - 1].
void update_ngrams(NgramTable& table, void (NgramTable::*update)(uint64_t, int32_t), const TokenIds& token_ids,
                   size_t begin, size_t end) {
  for (size_t index = begin; index < end; ++index) {
    const ContextKeys keys = hash_context(get_context(token_ids, index));
    for (uint64_t key : keys) table.prefetch(key);
    for (uint64_t key : keys) (table.*update)(key, token_ids[index]);
  }
}

constexpr auto is_less_probable = [](const auto& left, const auto& right) {
  return left.probability < right.probability;
};

}  // namespace

void Drafter::add_history(const TokenIds& response) {
  update_ngrams(shared_table_, &NgramTable::increment, response, 0, response.size());
}

void Drafter::remove_history(const TokenIds& response) {
  update_ngrams(shared_table_, &NgramTable::decrement, response, 0, response.size());
}

void Drafter::add_group(int32_t group_id, const TokenIds& prompt) {
  if (group_id < 0) throw std::invalid_argument("group_id must not be negative");
  group_tables_.resize(std::max<size_t>(group_tables_.size(), group_id + 1));
  group_tables_[group_id] = std::make_unique<NgramTable>();
  // From the second token, since a response does not start as a prompt does.
  update_ngrams(*group_tables_[group_id], &NgramTable::increment, prompt, 1, prompt.size());
}

void Drafter::remove_group(int32_t group_id) { group_tables_.at(group_id).reset(); }

void Drafter::add_sequence(int32_t sequence_id, int32_t group_id, int32_t first_token_id, int32_t max_tokens) {
  if (sequence_id < 0) throw std::invalid_argument("sequence_id must not be negative");
  sequences_.resize(std::max<size_t>(sequences_.size(), sequence_id + 1));
  sequences_[sequence_id] = {group_id, max_tokens, 0, {first_token_id}};
}

void Drafter::clear_sequences() {
  for (const Sequence& sequence : sequences_)
    update_ngrams(shared_table_, &NgramTable::decrement, sequence.token_ids, 0, sequence.indexed_count);
  sequences_.clear();
  group_tables_.clear();
  unindexed_sequence_ids_.clear();
  trees_ = {};
}

const DraftTrees& Drafter::propose(const std::vector<int32_t>& sequence_ids, int32_t max_rows,
                                   int32_t max_draft_tokens, float min_probability) {
  nodes_.clear();
  candidates_.clear();
  // At most this many draft tokens fit, so a candidate below the lowest of the best ones is never used.
  top_probabilities_.assign(std::max<int64_t>(1, max_rows - static_cast<int64_t>(sequence_ids.size())), min_probability);
  const auto tree_count = static_cast<int32_t>(sequence_ids.size());
  const auto has_free_row = [&] { return static_cast<int32_t>(nodes_.size()) < max_rows; };
  std::vector<int32_t> draft_counts(tree_count);
  const auto expand_node = [&](int32_t node_index) {
    const Node& node = nodes_[node_index];
    const Sequence& sequence = sequences_[sequence_ids[node.tree]];
    // A child's row would sample the token at this index.
    const int32_t token_index = static_cast<int32_t>(sequence.token_ids.size()) + node.depth + 1;
    if (has_free_row() && draft_counts[node.tree] < max_draft_tokens && token_index < sequence.max_tokens)
      push_candidates(node_index, sequence.group_id);
  };

  for (int32_t tree = 0; tree < tree_count; ++tree) {
    const TokenIds& token_ids = sequences_.at(sequence_ids[tree]).token_ids;
    nodes_.push_back({get_context(token_ids, token_ids.size()), tree, 0, 1});
  }
  for (int32_t tree = 0; tree < tree_count; ++tree) expand_node(tree);
  while (has_free_row() && !candidates_.empty()) {
    std::pop_heap(candidates_.begin(), candidates_.end(), is_less_probable);
    const Candidate best = candidates_.back();
    candidates_.pop_back();
    Node& parent = nodes_[best.parent];
    if (draft_counts[parent.tree] >= max_draft_tokens) continue;
    ++draft_counts[parent.tree];
    const auto child_index = static_cast<int32_t>(nodes_.size());
    (parent.last_child < 0 ? parent.first_child : nodes_[parent.last_child].next_sibling) = child_index;
    parent.last_child = child_index;
    Node child{{best.token_id}, parent.tree, parent.depth + 1, best.probability};
    std::copy(parent.context.begin(), parent.context.end() - 1, child.context.begin() + 1);
    nodes_.push_back(child);
    expand_node(child_index);
  }

  trees_ = {};
  for (int32_t tree = 0; tree < tree_count; ++tree) {
    append_subtree(tree, sequence_ids[tree]);
    trees_.cu_rows.push_back(static_cast<int32_t>(trees_.token_ids.size()));
  }
  return trees_;
}

// Interpolates from the longest context to the shortest, and at each length the group's table before the shared one.
void Drafter::push_candidates(int32_t node_index, int32_t group_id) {
  const float min_probability = top_probabilities_.front();
  if (nodes_[node_index].probability <= min_probability) return;
  const NgramTable* group_table = group_tables_.at(group_id).get();
  if (!group_table) throw std::invalid_argument("the sequence's group was removed");
  const ContextKeys keys = hash_context(nodes_[node_index].context);
  // In stages, so that the cache misses of each stage overlap.
  for (uint64_t key : keys) {
    shared_table_.prefetch(key);
    group_table->prefetch(key);
  }
  const auto find_entries = [&](const NgramTable& table) {
    std::array<const ContextEntry*, kNumOrders> entries{};
    // A missing context has no longer extension.
    for (size_t order = 0; order < kNumOrders && (entries[order] = table.find(keys[order])); ++order)
      __builtin_prefetch(entries[order]->data());
    return entries;
  };
  const auto group_entries = find_entries(*group_table), shared_entries = find_entries(shared_table_);
  std::array<Candidate, 2 * kNumOrders * kMaxContinuations> merged;
  auto merged_end = merged.begin();
  const float min_contribution = kMinContributionFraction * min_probability;
  float remaining = nodes_[node_index].probability;
  const auto interpolate = [&](const ContextEntry* entry, float escape) {
    if (!entry || remaining < min_contribution) return;
    const float weight = remaining / (entry->total_count + escape * entry->size);
    remaining -= weight * entry->total_count;
    for (int32_t rank = 0; rank < std::min(entry->size, kMaxContinuations); ++rank) {
      const Continuation continuation = entry->data()[rank];
      if (weight * continuation.count < min_contribution) break;
      const auto match = std::find_if(merged.begin(), merged_end, [&](const Candidate& candidate) {
        return candidate.token_id == continuation.token_id;
      });
      if (match == merged_end) *merged_end++ = {0, node_index, continuation.token_id};
      match->probability += weight * continuation.count;
    }
  };
  for (size_t order = kNumOrders; order-- > 0;) {
    interpolate(group_entries[order], kGroupEscape[order]);
    interpolate(shared_entries[order], kSharedEscape[order]);
  }
  for (auto candidate = merged.begin(); candidate != merged_end; ++candidate) {
    if (candidate->probability <= top_probabilities_.front()) continue;
    std::pop_heap(top_probabilities_.begin(), top_probabilities_.end(), std::greater<>());
    top_probabilities_.back() = candidate->probability;
    std::push_heap(top_probabilities_.begin(), top_probabilities_.end(), std::greater<>());
    candidates_.push_back(*candidate);
    std::push_heap(candidates_.begin(), candidates_.end(), is_less_probable);
  }
}

// The most probable child comes first, so the keys of an accepted path seldom have to move.
void Drafter::append_subtree(int32_t node_index, int32_t sequence_id) {
  const size_t row = trees_.token_ids.size();
  trees_.sequence_ids.push_back(sequence_id);
  trees_.token_ids.push_back(nodes_[node_index].context[0]);
  trees_.depths.push_back(nodes_[node_index].depth);
  trees_.subtree_ends.push_back(0);
  for (int32_t child = nodes_[node_index].first_child; child >= 0; child = nodes_[child].next_sibling)
    append_subtree(child, sequence_id);
  trees_.subtree_ends[row] = static_cast<int32_t>(trees_.token_ids.size());
}

std::vector<int32_t> Drafter::accept(const TokenIds& sampled, const TokenIds& stop_token_ids) {
  if (sampled.size() != trees_.token_ids.size())
    throw std::invalid_argument("`sampled` needs one token for each row of the last proposal");
  std::vector<int32_t> accepted_rows;
  for (size_t tree = 0; tree + 1 < trees_.cu_rows.size(); ++tree) {
    int32_t row = trees_.cu_rows[tree];
    unindexed_sequence_ids_.push_back(trees_.sequence_ids[row]);
    TokenIds& token_ids = sequences_[trees_.sequence_ids[row]].token_ids;
    while (true) {
      accepted_rows.push_back(row);
      token_ids.push_back(sampled[row]);
      if (std::count(stop_token_ids.begin(), stop_token_ids.end(), sampled[row])) break;
      int32_t child = row + 1;
      const int32_t end = trees_.subtree_ends[row];
      while (child < end && trees_.token_ids[child] != sampled[row]) child = trees_.subtree_ends[child];
      if (child == end) break;
      row = child;
    }
  }
  return accepted_rows;
}

void Drafter::index_accepted_tokens() {
  for (int32_t sequence_id : unindexed_sequence_ids_) {
    Sequence& sequence = sequences_[sequence_id];
    const size_t length = sequence.token_ids.size();
    for (NgramTable* table : {&shared_table_, group_tables_.at(sequence.group_id).get()})
      if (table) update_ngrams(*table, &NgramTable::increment, sequence.token_ids, sequence.indexed_count, length);
    sequence.indexed_count = length;
  }
  unindexed_sequence_ids_.clear();
}

size_t Drafter::count_bytes() const {
  size_t byte_count = shared_table_.count_bytes();
  for (const auto& table : group_tables_) byte_count += table ? table->count_bytes() : 0;
  for (const Sequence& sequence : sequences_) byte_count += sequence.token_ids.capacity() * sizeof(int32_t);
  return byte_count;
}

}  // namespace pointrft

// Draft trees for speculative decoding, from n-grams of a sequence's group and of earlier responses.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "ngram_table.h"

namespace pointrft {

using TokenIds = std::vector<int32_t>;

// The lengths of the contexts that are counted.
constexpr std::array<int32_t, 6> kContextLengths{1, 2, 3, 4, 6, 12};
constexpr size_t kNumOrders = kContextLengths.size();
using Context = std::array<int32_t, kContextLengths.back()>;  // the most recent token first

// One tree for each sequence, in depth-first order. A root row holds the sequence's last token.
// Row j is row i or an ancestor of it if j <= i < subtree_ends[j].
struct DraftTrees {
  std::vector<int32_t> cu_rows{0};
  std::vector<int32_t> sequence_ids, token_ids, depths, subtree_ends;  // one entry per row
};

class Drafter {
 public:
  void add_history(const TokenIds& response);
  void remove_history(const TokenIds& response);

  // Group and sequence ids are small indices, valid until `clear_sequences`.
  void add_group(int32_t group_id, const TokenIds& prompt);
  void remove_group(int32_t group_id);
  void add_sequence(int32_t sequence_id, int32_t group_id, int32_t first_token_id, int32_t max_tokens);
  void clear_sequences();

  // Adds the most probable draft tokens of all `sequence_ids`, up to `max_rows` rows with the roots.
  const DraftTrees& propose(const std::vector<int32_t>& sequence_ids, int32_t max_rows, int32_t max_draft_tokens,
                            float min_probability);
  // `sampled` has the model's token for each row of the last proposal. Appends each tree's accepted path to its
  // sequence, and returns the rows of those paths.
  std::vector<int32_t> accept(const TokenIds& sampled, const TokenIds& stop_token_ids);
  // Counts the n-grams of the accepted tokens. It is separate so that it can overlap the next forward pass.
  void index_accepted_tokens();

  size_t count_bytes() const;

 private:
  struct Sequence {
    int32_t group_id = 0, max_tokens = 0;
    size_t indexed_count = 0;
    TokenIds token_ids;
  };
  struct Node {
    Context context;
    int32_t tree, depth;
    float probability;  // of the whole path
    int32_t first_child = -1, last_child = -1, next_sibling = -1;
  };
  struct Candidate {
    float probability;
    int32_t parent, token_id;
  };

  void push_candidates(int32_t node_index, int32_t group_id);
  void append_subtree(int32_t node_index, int32_t sequence_id);

  NgramTable shared_table_;  // the history, and every sequence since `clear_sequences`
  std::vector<std::unique_ptr<NgramTable>> group_tables_;
  std::vector<Sequence> sequences_;
  std::vector<int32_t> unindexed_sequence_ids_;
  std::vector<Node> nodes_;
  std::vector<Candidate> candidates_;  // a max-heap
  std::vector<float> top_probabilities_;  // a min-heap of the best candidates so far
  DraftTrees trees_;
};

}  // namespace pointrft

// Splits one decode step's attention into tasks of similar size.
#pragma once

#include <cstdint>
#include <vector>

namespace pointrft {

// A tile of query rows against a range of one block table's keys.
struct AttentionTask {
  int32_t first_row, row_count;
  int32_t block_offset;  // into `block_ids`
  int32_t key_count;
  int32_t split_index;     // of the partial result, for each of its rows
  int32_t tree_offset;     // the key that belongs to `tree_first_row`; every earlier key is visible to all rows
  int32_t tree_first_row;  // -1 for a prompt's keys
};

// For each sequence: a row of `block_ids` with `width` columns, and the tokens that those blocks hold.
struct BlockTables {
  const int32_t* block_ids;
  int64_t width;
  const int32_t* lengths;
};

struct DecodeOptions {
  int32_t block_size, tile_rows, program_count, max_splits;
};

struct DecodePlan {
  std::vector<int32_t> slots, split_counts;  // one entry per row
  std::vector<int32_t> block_ids;
  std::vector<AttentionTask> tasks;  // the largest first
};

// Sequence s has the rows cu_rows[s] .. cu_rows[s + 1] - 1, whose keys follow its cached response tokens.
// Consecutive sequences with the same prompt blocks share the tasks for those keys.
DecodePlan plan_decode(const std::vector<int32_t>& cu_rows, BlockTables prompts, BlockTables responses,
                       DecodeOptions options);

}  // namespace pointrft

#include "decode_planner.h"

#include <algorithm>
#include <stdexcept>

namespace pointrft {
namespace {

int32_t divide_up(int32_t dividend, int32_t divisor) { return (dividend + divisor - 1) / divisor; }

class DecodePlanner {
 public:
  DecodePlanner(int32_t row_count, DecodeOptions options) : options_(options) {
    plan_.split_counts.resize(row_count);
  }

  void add_prompt(int32_t first_row, int32_t end_row, const int32_t* table, int64_t width, int32_t length) {
    const int32_t block_offset = append_blocks(table, width, length);
    for (int32_t row = first_row; length && row < end_row; row += options_.tile_rows)
      tiles_.push_back({row, std::min(options_.tile_rows, end_row - row), block_offset, length, 0, length, -1});
  }

  void add_response(int32_t first_row, int32_t end_row, const int32_t* table, int64_t width, int32_t length) {
    const int32_t block_size = options_.block_size, end = length + end_row - first_row;
    const int32_t block_offset = append_blocks(table, width, end);
    for (int32_t index = length; index < end; ++index)
      plan_.slots.push_back(table[index / block_size] * block_size + index % block_size);
    for (int32_t row = first_row; row < end_row; row += options_.tile_rows) {
      const int32_t row_count = std::min(options_.tile_rows, end_row - row);
      // In depth-first order no row attends to a later one.
      tiles_.push_back({row, row_count, block_offset, length + row + row_count - first_row, 0, length, first_row});
    }
  }

  DecodePlan finish() && {
    int32_t block_count = 0;
    for (const AttentionTask& tile : tiles_) block_count += divide_up(tile.key_count, options_.block_size);
    // Larger tasks are worthwhile if each program then has only one.
    const int32_t even_blocks = std::max(1, divide_up(block_count, options_.program_count));
    int32_t task_blocks = even_blocks;
    while (task_blocks <= 2 * even_blocks && count_tasks(task_blocks) > options_.program_count)
      task_blocks += 1 + even_blocks / 8;
    for (const AttentionTask& tile : tiles_) split_tile(tile, task_blocks > 2 * even_blocks ? even_blocks : task_blocks);
    std::stable_sort(plan_.tasks.begin(), plan_.tasks.end(),
                     [](const AttentionTask& left, const AttentionTask& right) { return left.key_count > right.key_count; });
    return std::move(plan_);
  }

 private:
  int32_t append_blocks(const int32_t* table, int64_t width, int32_t length) {
    const auto block_offset = static_cast<int32_t>(plan_.block_ids.size());
    const int32_t block_count = divide_up(length, options_.block_size);
    if (length < 0 || block_count > width) throw std::invalid_argument("a block table is too short for its tokens");
    plan_.block_ids.insert(plan_.block_ids.end(), table, table + block_count);
    return block_offset;
  }

  // A row's splits are shared between its prompt's tile and its response's.
  int32_t count_splits(const AttentionTask& tile, int32_t task_blocks) const {
    return std::min(divide_up(tile.key_count, options_.block_size * task_blocks), options_.max_splits / 2);
  }

  int32_t count_tasks(int32_t task_blocks) const {
    int32_t task_count = 0;
    for (const AttentionTask& tile : tiles_) task_count += count_splits(tile, task_blocks);
    return task_count;
  }

  void split_tile(const AttentionTask& tile, int32_t task_blocks) {
    const int32_t block_size = options_.block_size, block_count = divide_up(tile.key_count, block_size);
    const int32_t split_count = count_splits(tile, task_blocks);
    const auto row_splits = plan_.split_counts.begin() + tile.first_row;
    const int32_t first_split = *row_splits;
    std::fill_n(row_splits, tile.row_count, first_split + split_count);
    for (int32_t split = 0; split < split_count; ++split) {
      const int32_t first_block = block_count * split / split_count, first_key = first_block * block_size;
      const int32_t end_key = std::min(tile.key_count, block_count * (split + 1) / split_count * block_size);
      plan_.tasks.push_back({tile.first_row, tile.row_count, tile.block_offset + first_block, end_key - first_key,
                             first_split + split, tile.tree_offset - first_key, tile.tree_first_row});
    }
  }

  DecodeOptions options_;
  std::vector<AttentionTask> tiles_;  // unsplit tasks
  DecodePlan plan_;
};

}  // namespace

DecodePlan plan_decode(const std::vector<int32_t>& cu_rows, BlockTables prompts, BlockTables responses,
                       DecodeOptions options) {
  if (std::min({options.block_size, options.tile_rows, options.program_count, options.max_splits / 2}) < 1)
    throw std::invalid_argument("block_size, tile_rows and program_count must be positive");
  if (cu_rows.empty() || cu_rows[0] || std::adjacent_find(cu_rows.begin(), cu_rows.end(), std::greater_equal<>()) != cu_rows.end())
    throw std::invalid_argument("cu_rows must start at 0 and increase");
  const auto sequence_count = static_cast<int64_t>(cu_rows.size()) - 1;
  DecodePlanner planner(cu_rows.back(), options);
  // Prompts come first. All tiles of one prompt have equally many splits, which a response tile continues from.
  for (int64_t first = 0, end = 0; first < sequence_count; first = end) {
    const int32_t* table = prompts.block_ids + first * prompts.width;
    const auto shares_prompt = [&](int64_t sequence) {
      return prompts.lengths[sequence] == prompts.lengths[first] &&
             std::equal(table, table + prompts.width, prompts.block_ids + sequence * prompts.width);
    };
    while (end < sequence_count && shares_prompt(end)) ++end;
    planner.add_prompt(cu_rows[first], cu_rows[end], table, prompts.width, prompts.lengths[first]);
  }
  for (int64_t sequence = 0; sequence < sequence_count; ++sequence)
    planner.add_response(cu_rows[sequence], cu_rows[sequence + 1], responses.block_ids + sequence * responses.width,
                         responses.width, responses.lengths[sequence]);
  return std::move(planner).finish();
}

}  // namespace pointrft

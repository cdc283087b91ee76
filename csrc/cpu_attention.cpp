#include "cpu_attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#ifdef __x86_64__
#define POINTRFT_TARGET_CLONES __attribute__((target_clones("fma", "default")))
#else
#define POINTRFT_TARGET_CLONES
#endif

namespace pointrft {
namespace {

constexpr int32_t kLanes = kCpuLaneCount;
// The values of this many keys stay in the L1 cache while each column is summed.
constexpr int32_t kKeysPerBlock = 64;
// Replaces minus infinity, which would give NaN in a split where a query sees no key.
constexpr float kMaskedScore = -1e30f;

typedef float Lanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t IntLanes __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// kLanes consecutive query heads of one task and one KV head.
struct Tile {
  int32_t task_index, kv_head, first_query;
};

// Each split's results: (rows * heads, splits) base-2 log-sum-exps, and head_dim outputs for each.
struct PartialResults {
  int32_t split_count;
  std::vector<float> lse, outputs;
};

// x = 2^x, for x <= 0. A result under 2^-60 becomes 0, which keeps denormal numbers out of the sums.
__attribute__((always_inline)) inline void apply_exp2(Lanes& x) {
  const IntLanes underflows = x < -60.f;
  x = underflows ? Lanes{} : x;
  const IntLanes exponent = __builtin_convertvector(x - 0.5f, IntLanes);
  const Lanes remainder = (x - __builtin_convertvector(exponent, Lanes)) * static_cast<float>(M_LN2);
  Lanes taylor_sum = Lanes{} + 1.f;
#pragma GCC unroll 7
  for (int32_t order = 7; order > 0; --order) taylor_sum = 1.f + taylor_sum * (remainder * (1.f / order));
  x = underflows ? Lanes{} : taylor_sum * (Lanes)((exponent + 127) << 23);
}

POINTRFT_TARGET_CLONES
void compute_tile(const CpuAttentionInputs& inputs, Tile tile, PartialResults& partials) {
  const AttentionTask& task = inputs.tasks[tile.task_index];
  const int32_t head_dim = inputs.head_dim, group_size = inputs.num_heads / inputs.num_kv_heads;
  const int32_t key_count = task.key_count, query_count = std::min(kLanes, task.row_count * group_size - tile.first_query);

  // `scores` and `key_offsets` have kLanes entries of padding.
  std::vector<float> scratch(kLanes * (2 * head_dim + key_count + kLanes));
  Lanes *query = reinterpret_cast<Lanes*>(scratch.data()), *output = query + head_dim, *scores = output + head_dim;
  std::vector<int64_t> key_offsets(key_count + kLanes);
  for (int32_t start = 0; start < key_count; start += inputs.block_size) {
    const int64_t block = int64_t{tile.kv_head} * inputs.block_count + inputs.block_ids[task.block_offset + start / inputs.block_size];
    for (int32_t index = 0; index < std::min(inputs.block_size, key_count - start); ++index)
      key_offsets[start + index] = (block * inputs.block_size + index) * head_dim;
  }

  IntLanes rows{};
  int64_t head_indices[kLanes];
  const auto scale = static_cast<float>(M_LOG2E / std::sqrt(head_dim));
  for (int32_t lane = 0; lane < query_count; ++lane) {
    const int32_t query_index = tile.first_query + lane;
    rows[lane] = task.first_row + query_index / group_size;
    head_indices[lane] = int64_t{rows[lane]} * inputs.num_heads + tile.kv_head * group_size + query_index % group_size;
    for (int32_t column = 0; column < head_dim; ++column)
      query[column][lane] = inputs.query[head_indices[lane] * head_dim + column] * scale;
  }

  for (int32_t start = 0; start < key_count; start += kLanes) {
    Lanes sums[kLanes] = {};
    for (int32_t column = 0; column < head_dim; ++column)
#pragma GCC unroll 8
      for (int32_t index = 0; index < kLanes; ++index)
        sums[index] += query[column] * inputs.keys[key_offsets[start + index] + column];
#pragma GCC unroll 8
    for (int32_t index = 0; index < kLanes; ++index) scores[start + index] = sums[index];
  }

  const Lanes masked_scores = Lanes{} + kMaskedScore;
  for (int32_t key = std::max(0, task.tree_offset); key < key_count; ++key) {
    const int32_t key_row = task.tree_first_row + key - task.tree_offset;
    scores[key] = (key_row <= rows) & (rows < inputs.subtree_ends[key_row]) ? scores[key] : masked_scores;
  }
  Lanes max_score = masked_scores, weight_sum{};
  for (int32_t key = 0; key < key_count; ++key) max_score = scores[key] > max_score ? scores[key] : max_score;
  for (int32_t key = 0; key < key_count; ++key) {
    apply_exp2(scores[key] -= max_score);
    weight_sum += scores[key];
  }

  for (int32_t start = 0; start < key_count; start += kKeysPerBlock) {
    const int32_t end = std::min(key_count, start + kKeysPerBlock);
    for (int32_t column = 0; column < head_dim; column += kLanes) {
      Lanes sums[kLanes];
#pragma GCC unroll 8
      for (int32_t index = 0; index < kLanes; ++index) sums[index] = output[column + index];
      for (int32_t key = start; key < end; ++key)
#pragma GCC unroll 8
        for (int32_t index = 0; index < kLanes; ++index)
          sums[index] += scores[key] * inputs.values[key_offsets[key] + column + index];
#pragma GCC unroll 8
      for (int32_t index = 0; index < kLanes; ++index) output[column + index] = sums[index];
    }
  }

  for (int32_t column = 0; column < head_dim; ++column) output[column] /= weight_sum;
  for (int32_t lane = 0; lane < query_count; ++lane) {
    const int64_t partial_index = head_indices[lane] * partials.split_count + task.split_index;
    partials.lse[partial_index] = max_score[lane] + std::log2(weight_sum[lane]);
    for (int32_t column = 0; column < head_dim; ++column)
      partials.outputs[partial_index * head_dim + column] = output[column][lane];
  }
}

void merge_splits(const PartialResults& partials, int64_t head_index, int32_t head_dim, float* output) {
  const float* lse = &partials.lse[head_index * partials.split_count];
  const float max_lse = *std::max_element(lse, lse + partials.split_count);
  float weight_sum = 0;
  std::fill_n(output, head_dim, 0.f);
  for (int32_t split = 0; split < partials.split_count; ++split) {
    const float weight = std::exp2(lse[split] - max_lse);
    const float* partial = &partials.outputs[(head_index * partials.split_count + split) * head_dim];
    for (int32_t column = 0; column < head_dim; ++column) output[column] += weight * partial[column];
    weight_sum += weight;
  }
  for (int32_t column = 0; column < head_dim; ++column) output[column] /= weight_sum;
}

}  // namespace

void compute_cpu_attention(const CpuAttentionInputs& inputs, float* output, int32_t thread_count) {
  std::vector<Tile> tiles;
  int32_t split_count = 1;
  for (int32_t task_index = 0; task_index < inputs.task_count; ++task_index) {
    const AttentionTask& task = inputs.tasks[task_index];
    split_count = std::max(split_count, task.split_index + 1);
    for (int32_t kv_head = 0; kv_head < inputs.num_kv_heads; ++kv_head)
      for (int32_t first = 0; first < task.row_count * inputs.num_heads / inputs.num_kv_heads; first += kLanes)
        tiles.push_back({task_index, kv_head, first});
  }
  const int64_t head_count = int64_t{inputs.row_count} * inputs.num_heads;
  PartialResults partials{split_count, std::vector<float>(head_count * split_count, kMaskedScore),
                          std::vector<float>(head_count * split_count * inputs.head_dim)};
#pragma omp parallel num_threads(thread_count)
  {
#pragma omp for schedule(dynamic)
    for (size_t index = 0; index < tiles.size(); ++index) compute_tile(inputs, tiles[index], partials);
#pragma omp for
    for (int64_t head_index = 0; head_index < head_count; ++head_index)
      merge_splits(partials, head_index, inputs.head_dim, output + head_index * inputs.head_dim);
  }
}

}  // namespace pointrft

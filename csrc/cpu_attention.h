// One decode step's attention on a CPU, in fp32.
#pragma once

#include <cstdint>

#include "decode_planner.h"

namespace pointrft {

// `head_dim` must be a multiple of this.
constexpr int32_t kCpuLaneCount = 8;

// All arrays are contiguous. The tables are those of a `DecodePlan`.
struct CpuAttentionInputs {
  const float* query;          // (row_count, num_heads, head_dim)
  const float *keys, *values;  // (num_kv_heads, block_count, block_size, head_dim)
  const AttentionTask* tasks;
  const int32_t *block_ids, *subtree_ends;
  int32_t task_count, row_count, num_heads, num_kv_heads, block_count, block_size, head_dim;
};

// `output` has the shape of the query. Each query head has a SIMD lane of its own and sums over its keys in order,
// so the bits of a row's result depend on neither the other rows nor `thread_count`.
void compute_cpu_attention(const CpuAttentionInputs& inputs, float* output, int32_t thread_count);

}  // namespace pointrft

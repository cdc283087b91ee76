// Index tables for packed vision-language batches. Plain C++: no Python, no torch.
#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace pointrft {

using IndexTable = std::vector<int32_t>;
using Size = std::array<int32_t, 2>;  // height, width

struct PatchConfig {
  int32_t patch_size;   // pixels along a patch's side
  int32_t merge_size;   // patches along a token's side
  int32_t window_size;  // tokens along an attention window's side; 0 is one window for a whole image
};

// A gather and its transpose. Output row i reads source row index[i], or nothing when that is -1.
// Source row j is read by the output rows output_rows[offsets[j]] .. output_rows[offsets[j + 1] - 1].
struct RowMap {
  IndexTable index, offsets, output_rows;
};

// One entry per patch, in window order, for RGB images stored one after another.
struct ImagePlan {
  std::vector<int64_t> byte_offsets;  // byte offset of the patch's top-left pixel
  IndexTable row_strides;                 // bytes in one pixel row of its image
  IndexTable row, column;            // its position in that image's patch grid
  IndexTable cu_window_seqlens{0}, cu_image_seqlens{0};
  IndexTable feature_rows;  // for each token in reading order, its row among the merged features
};

// A prompt, the offsets of its images, and the responses that continue it.
struct PromptGroup {
  IndexTable prompt;
  std::vector<std::pair<int32_t, int32_t>> images;  // (offset of the first token, image index), ascending
  std::vector<IndexTable> responses;
  IndexTable prompt_targets;  // indices of prompt tokens that are targets of the first response too
};

struct TextPlan {
  IndexTable token_ids;
  std::array<IndexTable, 3> positions;  // M-RoPE: time, height, width
  IndexTable cu_seqlens_q{0}, cu_seqlens_k{0};
  RowMap keys;        // packed rows -> each segment's keys, prompt first
  RowMap features;    // merged image features -> packed rows
  RowMap logits_indices;  // packed rows -> one row per target
  IndexTable targets;
  IndexTable response;       // the response that each target belongs to
  IndexTable next_position;  // per prompt, the position of the token after it
};

ImagePlan plan_images(const std::vector<Size>& sizes, PatchConfig patch_config);

TextPlan plan_text(const std::vector<PromptGroup>& groups, const std::vector<Size>& sizes, PatchConfig patch_config,
                   const IndexTable& feature_rows);

RowMap map_rows(IndexTable index, int32_t source_count);

}  // namespace pointrft

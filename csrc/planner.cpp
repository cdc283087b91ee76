#include "planner.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <string>

namespace pointrft {
namespace {

constexpr int32_t kChannels = 3;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

int32_t get_length(const IndexTable& table) {
  require(table.size() <= std::numeric_limits<int32_t>::max(), "a batch may hold no more than 2^31 - 1 rows");
  return static_cast<int32_t>(table.size());
}

Size compute_token_grid(Size pixels, PatchConfig patch_config) {
  require(patch_config.patch_size > 0 && patch_config.merge_size > 0 && patch_config.window_size >= 0,
          "patch_size and merge_size must be positive, and window_size not negative");
  const int32_t side = patch_config.patch_size * patch_config.merge_size;
  if (pixels[0] <= 0 || pixels[1] <= 0 || pixels[0] % side || pixels[1] % side)
    throw std::invalid_argument("an image's sides must be positive multiples of " + std::to_string(side));
  return {pixels[0] / side, pixels[1] / side};
}

void append_range(IndexTable& table, int32_t first, int32_t end) {
  for (int32_t value = first; value < end; ++value) table.push_back(value);
}

class TextPlanner {
 public:
  TextPlanner(const std::vector<Size>& sizes, PatchConfig patch_config, const IndexTable& feature_rows)
      : feature_rows_(feature_rows) {
    for (Size size : sizes) {
      grids_.push_back(compute_token_grid(size, patch_config));
      token_offsets_.push_back(token_offsets_.back() + grids_.back()[0] * grids_.back()[1]);
    }
  }

  void add(const PromptGroup& group) {
    require(!group.prompt.empty() && !group.responses.empty(), "a group needs a prompt and a response");
    const int32_t prompt_start = get_row_count();
    const int32_t next_position = add_prompt(group);
    const int32_t prompt_end = get_row_count();
    plan_.next_position.push_back(next_position);
    for (int32_t index : group.prompt_targets) {
      require(index > 0 && index < get_length(group.prompt), "a prompt target must follow another token of its prompt");
      logits_indices_.push_back(prompt_start + index - 1);
      plan_.targets.push_back(group.prompt[index]);
      plan_.response.push_back(response_count_);
    }

    for (const IndexTable& response : group.responses) {
      require(!response.empty(), "a response needs one or more tokens");
      // The last token predicts nothing, so it is a target only.
      const int32_t start = get_row_count();
      for (int32_t i = 0; i + 1 < get_length(response); ++i) add_text(response[i], next_position + i);

      logits_indices_.push_back(prompt_end - 1);
      append_range(logits_indices_, start, get_row_count());
      plan_.targets.insert(plan_.targets.end(), response.begin(), response.end());
      plan_.response.insert(plan_.response.end(), response.size(), response_count_++);

      // The first response shares the prompt's segment; a later one may have no rows to attend from.
      if (get_row_count() == plan_.cu_seqlens_q.back()) continue;
      append_range(keys_, prompt_start, prompt_end);
      append_range(keys_, start, get_row_count());
      plan_.cu_seqlens_q.push_back(get_row_count());
      plan_.cu_seqlens_k.push_back(get_length(keys_));
    }
  }

  TextPlan finish() && {
    plan_.keys = map_rows(std::move(keys_), get_row_count());
    plan_.features = map_rows(std::move(features_), get_length(feature_rows_));
    plan_.logits_indices = map_rows(std::move(logits_indices_), get_row_count());
    return std::move(plan_);
  }

 private:
  int32_t get_row_count() const { return get_length(plan_.token_ids); }

  void add_token(int32_t token, std::array<int32_t, 3> position, int32_t feature) {
    plan_.token_ids.push_back(token);
    for (size_t axis = 0; axis < position.size(); ++axis) plan_.positions[axis].push_back(position[axis]);
    features_.push_back(feature);
  }

  void add_text(int32_t token, int32_t position) { add_token(token, {position, position, position}, -1); }

  // Returns the position that follows the prompt.
  int32_t add_prompt(const PromptGroup& group) {
    int32_t offset = 0, position = 0;
    for (auto [start, image] : group.images) {
      require(image >= 0 && static_cast<size_t>(image) < grids_.size(), "a prompt names an unknown image");
      const auto [height, width] = grids_[image];
      require(start >= offset && start <= get_length(group.prompt) - height * width,
              "an image's tokens overlap another's or pass the end of the prompt");
      while (offset < start) add_text(group.prompt[offset++], position++);
      for (int32_t i = 0; i < height * width; ++i)
        add_token(group.prompt[offset++], {position, position + i / width, position + i % width},
                  feature_rows_[token_offsets_[image] + i]);
      position += std::max(height, width);
    }
    while (offset < get_length(group.prompt)) add_text(group.prompt[offset++], position++);
    return position;
  }

  const IndexTable& feature_rows_;
  std::vector<Size> grids_;
  IndexTable token_offsets_{0};
  IndexTable keys_, features_, logits_indices_;
  int32_t response_count_ = 0;
  TextPlan plan_;
};

}  // namespace

RowMap map_rows(IndexTable index, int32_t source_count) {
  require(source_count >= 0, "the number of source rows must not be negative");
  RowMap map{std::move(index), IndexTable(static_cast<size_t>(source_count) + 1), {}};
  for (int32_t source : map.index) {
    require(source >= -1 && source < source_count, "a row index is out of range");
    if (source >= 0) ++map.offsets[source + 1];
  }
  std::partial_sum(map.offsets.begin(), map.offsets.end(), map.offsets.begin());
  map.output_rows.resize(map.offsets.back());
  IndexTable next = map.offsets;
  for (int32_t row = 0; row < get_length(map.index); ++row)
    if (map.index[row] >= 0) map.output_rows[next[map.index[row]]++] = row;
  return map;
}

ImagePlan plan_images(const std::vector<Size>& sizes, PatchConfig patch_config) {
  const auto [patch, merge, window_size] = patch_config;
  ImagePlan plan;
  int64_t image_offset = 0;
  int32_t features = 0;
  size_t patch_count = 0;
  for (Size size : sizes) {
    const auto [height, width] = compute_token_grid(size, patch_config);
    patch_count += static_cast<size_t>(height) * width * merge * merge;
  }
  plan.byte_offsets.reserve(patch_count);
  for (IndexTable* table : {&plan.row_strides, &plan.row, &plan.column}) table->reserve(patch_count);
  for (Size size : sizes) {
    const auto [height, width] = compute_token_grid(size, patch_config);
    const int32_t window = window_size ? window_size : std::max(height, width);
    const int32_t stride = size[1] * kChannels;
    const int32_t first_token = features;
    plan.feature_rows.resize(plan.feature_rows.size() + static_cast<size_t>(height) * width);
    for (int32_t top = 0; top < height; top += window) {
      for (int32_t left = 0; left < width; left += window) {
        for (int32_t y = top; y < std::min(top + window, height); ++y) {
          for (int32_t x = left; x < std::min(left + window, width); ++x) {
            plan.feature_rows[first_token + y * width + x] = features++;
            for (int32_t part = 0; part < merge * merge; ++part) {
              const int32_t row = y * merge + part / merge, column = x * merge + part % merge;
              plan.byte_offsets.push_back(image_offset + (int64_t{row} * stride + column * kChannels) * patch);
              plan.row_strides.push_back(stride);
              plan.row.push_back(row);
              plan.column.push_back(column);
            }
          }
        }
        plan.cu_window_seqlens.push_back(get_length(plan.row));
      }
    }
    plan.cu_image_seqlens.push_back(get_length(plan.row));
    image_offset += int64_t{size[0]} * stride;
  }
  return plan;
}

TextPlan plan_text(const std::vector<PromptGroup>& groups, const std::vector<Size>& sizes, PatchConfig patch_config,
                   const IndexTable& feature_rows) {
  TextPlanner planner(sizes, patch_config, feature_rows);
  for (const PromptGroup& group : groups) planner.add(group);
  return std::move(planner).finish();
}

}  // namespace pointrft

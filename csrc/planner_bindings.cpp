// Exposes the planner's tables to Python as NumPy arrays. pointrft_kernels/plan.py is the only caller.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <tuple>

#include "planner.h"

namespace py = pybind11;
using namespace py::literals;
using namespace pointrft;

namespace {

using GroupTuple = std::tuple<IndexTable, std::vector<std::pair<int32_t, int32_t>>, std::vector<IndexTable>, IndexTable>;

template <typename T>
py::array_t<T> to_array(const std::vector<T>& table) {
  return py::array_t<T>(static_cast<py::ssize_t>(table.size()), table.data());
}

template <typename... Tables>
py::tuple to_arrays(const Tables&... tables) {
  return py::make_tuple(to_array(tables)...);
}

template <typename... Rest>
py::array_t<int32_t> stack_tables(const IndexTable& first, const Rest&... rest) {
  py::array_t<int32_t> stacked({sizeof...(rest) + 1, first.size()});
  int32_t* destination = stacked.mutable_data();
  for (const IndexTable* table : {&first, &rest...}) destination = std::copy(table->begin(), table->end(), destination);
  return stacked;
}

py::tuple to_tuple(const RowMap& map) { return to_arrays(map.index, map.offsets, map.output_rows); }

py::dict plan_batch(std::vector<GroupTuple> tuples, const std::vector<Size>& sizes, int32_t patch, int32_t merge,
                    int32_t window) {
  ImagePlan images;
  TextPlan text;
  {
    py::gil_scoped_release release;
    std::vector<PromptGroup> groups;
    for (auto& [prompt, image_offsets, responses, prompt_targets] : tuples)
      groups.push_back({std::move(prompt), std::move(image_offsets), std::move(responses), std::move(prompt_targets)});
    images = plan_images(sizes, {patch, merge, window});
    text = plan_text(groups, sizes, {patch, merge, window}, images.feature_rows);
  }
  return py::dict(
      "byte_offsets"_a = to_array(images.byte_offsets), "row_strides"_a = to_array(images.row_strides),
      "patch_positions"_a = stack_tables(images.row, images.column), "cu_window_seqlens"_a = to_array(images.cu_window_seqlens),
      "cu_image_seqlens"_a = to_array(images.cu_image_seqlens), "token_ids"_a = to_array(text.token_ids),
      "positions"_a = stack_tables(text.positions[0], text.positions[1], text.positions[2]),
      "cu_seqlens_q"_a = to_array(text.cu_seqlens_q), "cu_seqlens_k"_a = to_array(text.cu_seqlens_k),
      "keys"_a = to_tuple(text.keys), "features"_a = to_tuple(text.features),
      "logits_indices"_a = to_tuple(text.logits_indices), "targets"_a = to_array(text.targets),
      "response"_a = to_array(text.response), "next_position"_a = to_array(text.next_position));
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  module.def("plan_batch", &plan_batch);
  module.def("map_rows", [](IndexTable index, int32_t source_count) { return to_tuple(map_rows(std::move(index), source_count)); });
}

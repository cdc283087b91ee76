// Exposes the CPU's kernels to Python, on NumPy arrays. Each binding checks the indices that its kernel reads through.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>

#include "cpu_attention.h"
#include "cpu_patches.h"

namespace py = pybind11;
using namespace pointrft;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

constexpr int64_t kTaskFieldCount = sizeof(AttentionTask) / sizeof(int32_t);

void check_range(const char* name, int64_t value, int64_t min, int64_t max) {
  if (value < min || value > max)
    throw std::invalid_argument(py::str("{} is {}, but must be from {} to {}").format(name, value, min, max));
}

int32_t get_size(const py::array& array, int axis) { return static_cast<int32_t>(array.shape(axis)); }

Array<float> compute_attention(Array<float> query, Array<float> keys, Array<float> values, Array<int32_t> tasks,
                               Array<int32_t> block_ids, Array<int32_t> subtree_ends, int32_t thread_count) {
  const CpuAttentionInputs inputs{
      query.data(), keys.data(), values.data(), reinterpret_cast<const AttentionTask*>(tasks.data()),
      block_ids.data(), subtree_ends.data(), get_size(tasks, 0), get_size(query, 0), get_size(query, 1),
      get_size(keys, 0), get_size(keys, 1), get_size(keys, 2), get_size(keys, 3)};
  if (query.shape(2) != inputs.head_dim || inputs.head_dim % kCpuLaneCount || values.size() != keys.size() ||
      !inputs.num_kv_heads || inputs.num_heads % inputs.num_kv_heads || !inputs.block_size)
    throw std::invalid_argument("the heads of `query` do not match those of `cache`");
  check_range("`plan.tasks`'s column count", tasks.shape(1), kTaskFieldCount, kTaskFieldCount);
  check_range("`plan`'s row count", subtree_ends.size(), inputs.row_count, inputs.row_count);
  for (py::ssize_t index = 0; index < block_ids.size(); ++index)
    check_range("`plan`'s block id", inputs.block_ids[index], 0, inputs.block_count - 1);
  std::for_each(inputs.tasks, inputs.tasks + inputs.task_count, [&](const AttentionTask& task) {
    check_range("a task's row_count", task.row_count, 1, inputs.row_count);
    check_range("a task's first_row", task.first_row, 0, inputs.row_count - task.row_count);
    check_range("a task's key_count", task.key_count, 1, block_ids.size() * inputs.block_size);
    check_range("a task's block_offset", task.block_offset, 0, block_ids.size() - 1 - (task.key_count - 1) / inputs.block_size);
    check_range("a task's split_index", task.split_index, 0, inputs.task_count - 1);
    if (const int64_t tree_keys = int64_t{task.key_count} - task.tree_offset; tree_keys > 0)
      check_range("a task's tree_first_row", task.tree_first_row, 0, inputs.row_count - tree_keys);
  });
  Array<float> output({inputs.row_count, inputs.num_heads, inputs.head_dim});
  compute_cpu_attention(inputs, output.mutable_data(), thread_count);
  return output;
}

Array<float> cut_patches(Array<uint8_t> pixels, Array<int64_t> byte_offsets, Array<int64_t> row_strides, int32_t patch_size,
                         std::array<float, 3> scales, std::array<float, 3> shifts, int32_t thread_count) {
  const CpuPatchInputs inputs{pixels.data(), byte_offsets.data(), row_strides.data(), byte_offsets.size(), patch_size, scales, shifts};
  for (int64_t patch = 0; patch < inputs.patch_count; ++patch) {
    const int64_t stride = row_strides.at(patch), patch_extent = (patch_size - 1) * stride + 3 * patch_size;
    check_range("`plan`'s row stride", stride, 0, pixels.size());
    check_range("`plan`'s byte offset", byte_offsets.at(patch), 0, pixels.size() - patch_extent);
  }
  Array<float> output({inputs.patch_count, int64_t{3} * patch_size * patch_size});
  cut_cpu_patches(inputs, output.mutable_data(), thread_count);
  return output;
}

}  // namespace

PYBIND11_MODULE(_cpu_kernels, module) {
  module.attr("LANE_COUNT") = kCpuLaneCount;
  module.def("compute_attention", &compute_attention);
  module.def("cut_patches", &cut_patches);
}

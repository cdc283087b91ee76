// Exposes the drafter and the decode planner to Python. Tables cross as int32 NumPy arrays.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "decode_planner.h"
#include "drafter.h"

namespace py = pybind11;
using namespace pointrft;

namespace {

using IntArray = py::array_t<int32_t, py::array::c_style | py::array::forcecast>;

std::vector<int32_t> to_vector(const IntArray& array) { return {array.data(), array.data() + array.size()}; }

IntArray to_array(const std::vector<int32_t>& values) {
  return IntArray(static_cast<py::ssize_t>(values.size()), values.data());
}

BlockTables to_block_tables(const IntArray& block_ids, const IntArray& lengths, py::ssize_t sequence_count) {
  if (block_ids.ndim() != 2 || block_ids.shape(0) != sequence_count || lengths.size() != sequence_count)
    throw std::invalid_argument("block tables and lengths need one row for each sequence");
  return {block_ids.data(), block_ids.shape(1), lengths.data()};
}

py::tuple plan_decode_arrays(IntArray cu_rows, IntArray prompt_blocks, IntArray prompt_lengths,
                             IntArray response_blocks, IntArray response_lengths, int32_t block_size,
                             int32_t tile_rows, int32_t program_count, int32_t max_splits) {
  const DecodePlan plan =
      plan_decode(to_vector(cu_rows), to_block_tables(prompt_blocks, prompt_lengths, cu_rows.size() - 1),
                  to_block_tables(response_blocks, response_lengths, cu_rows.size() - 1),
                  {block_size, tile_rows, program_count, max_splits});
  const IntArray tasks({plan.tasks.size(), sizeof(AttentionTask) / sizeof(int32_t)},
                       reinterpret_cast<const int32_t*>(plan.tasks.data()));
  return py::make_tuple(to_array(plan.slots), to_array(plan.split_counts), to_array(plan.block_ids), tasks);
}

}  // namespace

PYBIND11_MODULE(_decoding, module) {
  module.def("plan_decode", &plan_decode_arrays);
  py::class_<Drafter>(module, "Drafter")
      .def(py::init<>())
      .def("add_history", [](Drafter& self, IntArray response) { self.add_history(to_vector(response)); })
      .def("remove_history", [](Drafter& self, IntArray response) { self.remove_history(to_vector(response)); })
      .def("add_group", [](Drafter& self, int32_t id, IntArray prompt) { self.add_group(id, to_vector(prompt)); })
      .def("remove_group", &Drafter::remove_group)
      .def("add_sequence", &Drafter::add_sequence)
      .def("clear_sequences", &Drafter::clear_sequences)
      .def("propose",
           [](Drafter& self, IntArray sequence_ids, int32_t max_rows, int32_t max_draft_tokens, float min_probability) {
             const DraftTrees& trees = self.propose(to_vector(sequence_ids), max_rows, max_draft_tokens, min_probability);
             return py::make_tuple(to_array(trees.cu_rows), to_array(trees.sequence_ids), to_array(trees.token_ids),
                                   to_array(trees.depths), to_array(trees.subtree_ends));
           })
      .def("accept",
           [](Drafter& self, IntArray sampled, IntArray stop_token_ids) {
             return to_array(self.accept(to_vector(sampled), to_vector(stop_token_ids)));
           })
      .def("index_accepted_tokens", &Drafter::index_accepted_tokens)
      .def("count_bytes", &Drafter::count_bytes);
}

// uint8 images to normalized fp32 patches, on a CPU.
#pragma once

#include <array>
#include <cstdint>

namespace pointrft {

struct CpuPatchInputs {
  const uint8_t* pixels;        // RGB
  const int64_t* byte_offsets;  // (patch_count,): of each patch's first pixel
  const int64_t* row_strides;   // (patch_count,): in bytes
  int64_t patch_count;
  int32_t patch_size;
  std::array<float, 3> scales, shifts;  // by channel
};

// `output` is (patch_count, 3, patch_size, patch_size).
void cut_cpu_patches(const CpuPatchInputs& inputs, float* output, int32_t thread_count);

}  // namespace pointrft

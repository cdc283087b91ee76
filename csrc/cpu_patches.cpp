#include "cpu_patches.h"

namespace pointrft {

void cut_cpu_patches(const CpuPatchInputs& inputs, float* output, int32_t thread_count) {
  float normalized[3][256];
  for (int32_t channel = 0; channel < 3; ++channel)
    for (int32_t value = 0; value < 256; ++value)
      normalized[channel][value] = value * inputs.scales[channel] + inputs.shifts[channel];
  const int64_t size = inputs.patch_size, area = size * size;
#pragma omp parallel for num_threads(thread_count)
  for (int64_t patch = 0; patch < inputs.patch_count; ++patch)
    for (int64_t row = 0; row < size; ++row) {
      const uint8_t* source = inputs.pixels + inputs.byte_offsets[patch] + row * inputs.row_strides[patch];
      float* destination = output + 3 * area * patch + row * size;
      for (int64_t column = 0; column < size; ++column)
        for (int32_t channel = 0; channel < 3; ++channel)
          destination[channel * area + column] = normalized[channel][source[3 * column + channel]];
    }
}

}  // namespace pointrft

// Which kernels a GPU runs, and whose bits they give. docs/gpus.md lists the cards.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "samebits/device.hpp"

namespace samebits {

enum class KernelSet : std::uint8_t {
  hopper,    // All of Hopper's instructions.
  portable,  // Those of sm_80, within 99 KiB of shared memory.
};

// Throws DeviceError unless `gpu` is a usable GPU.
KernelSet kernel_set(Device gpu);

// Makes Hopper GPUs take the portable kernels too, as SAMEBITS_PORTABLE=1 in the environment does. That
// changes their arithmetic profile, so it is for tests. No op may run, and no model be loaded, meanwhile.
void force_portable_kernels(bool forced);

// Devices with one profile give the same bits. It is "hopper" for a Hopper GPU and for the CPU, and
// "portable-sm_86" and the like for the portable kernels.
std::string arithmetic_profile(Device device);

// What this build has machine code for, such as "sm_90a" and "sm_86". Empty without CUDA.
std::vector<std::string> compiled_architectures();

}  // namespace samebits

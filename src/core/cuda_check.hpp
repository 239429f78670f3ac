#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "samebits/error.hpp"

namespace samebits {

inline void cuda_check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that the process stays usable where CUDA allows.
  throw DeviceError(std::string(what) + " failed: " + cudaGetErrorString(status));
}

}  // namespace samebits

#include <cudaTypedefs.h>

#include <string>

#include "core/cuda_check.hpp"
#include "core/dry_run.hpp"
#include "core/tensor_map.cuh"

namespace samebits {

CUtensorMap make_tensor_map(const BoxLayout& layout) {
  if (DryRun::active() != nullptr) return {};
  // Looked up at run time, so that the library loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    cuda_check(
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "finding cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const CUtensorMapSwizzle swizzle = !layout.swizzled       ? CU_TENSOR_MAP_SWIZZLE_NONE
                                     : layout.box[0] == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : layout.box[0] == 64  ? CU_TENSOR_MAP_SWIZZLE_64B
                                                            : CU_TENSOR_MAP_SWIZZLE_32B;
  constexpr std::array<std::uint32_t, 3> kEveryElement{1, 1, 1};
  std::array sizes = layout.sizes;
  std::array box = layout.box;
  if (!layout.swizzled) {
    sizes[0] /= kPlainUnit;
    box[0] /= kPlainUnit;
  }
  CUtensorMap map{};
  const CUresult status =
      encode(&map, layout.swizzled ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT64, 3,
             const_cast<void*>(layout.data), sizes.data(), layout.strides.data(), box.data(),
             kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw DeviceError("describing a tensor failed: driver error " + std::to_string(status));
  return map;
}

}  // namespace samebits

#include "ops/deltanet/kernels/staged.cuh"

namespace samebits::deltanet {

void launch_staged_wgmma(const NetCall& call, std::byte* workspace, Stream stream) {
  in_form(call, [&]<Form F>() { stage_and_recur<4, F, true>(call, workspace, stream); });
}

}  // namespace samebits::deltanet

#include "ops/deltanet/kernels/staged.cuh"

namespace samebits::deltanet {

void launch_staged(const NetCall& call, int columns, std::byte* workspace, Stream stream) {
  in_form(call, [&]<Form F>() {
    if constexpr (!kByChannel<F>) {
      if (columns == 2 * kSlabColumns) return stage_and_recur<2, F, false>(call, workspace, stream);
    }
    stage_and_recur<4, F, false>(call, workspace, stream);
  });
}

}  // namespace samebits::deltanet

// In a file of its own, so that most sources are the same with and without CUDA, and ccache shares them.
#pragma once

namespace samebits {

inline constexpr bool kHasCuda = SAMEBITS_HAS_CUDA != 0;

}  // namespace samebits

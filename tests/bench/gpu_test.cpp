#include "bench/cases.hpp"
#include "bench/gpu/data.hpp"
#include "core/text_file.hpp"
#include "samebits/tuning.hpp"
#include "support/scratch_folder.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

TEST(BenchGpu, ScreeningTellsOtherBitsApart) {
  SKIP_WITHOUT_GPU();
  const Tensor out(DType::u8, {4096}, Device::cuda());
  const auto writing = [&](std::int64_t bytes) {
    return bench::Workload{.launch = [&out, bytes](int, Stream stream) {
      fill_bytes(out.view().slice(0, 0, bytes), 7, stream);
    }};
  };
  const std::vector workloads{writing(4096), writing(4095), writing(4096)};
  const std::vector<bench::Screening> results = bench::make_gpu_timer()->screen(workloads, {{out}});
  EXPECT_EQ(results[0].checksum, results[2].checksum);
  EXPECT_NE(results[0].checksum, results[1].checksum);
  EXPECT_GT(results[0].us, 0);
}

TEST(BenchGpu, ACaseTakesTheLoadedTablesVariant) {
  SKIP_WITHOUT_GPU();
  const ScratchFolder folder;
  bench::Pools pools(Device::cuda(), bench::random_on_gpu, 1 << 20);
  const bench::Case one = bench::matching(bench::all_cases(), "fp8_quantize/m1_k2048")[0];
  for (const std::string variant : {"lanes4", "scalar"}) {
    write_text_file(folder / "table",
                    "samebits-tuning 1\ncard C\nfp8_quantize k=2048 x_bits=16 rows=4 " + variant);
    load_tuning_table(folder / "table");
    EXPECT_EQ(one.set_up(pools).default_variant, variant);
  }
  unload_tuning_table();
}

}  // namespace
}  // namespace samebits::testing

#include "families/attention/sparse_lookup.hpp"
#include "ops/attention/sparse/kernels/list_kernel.cuh"
#include "ops/attention/token_lists/op.hpp"

namespace samebits::contract {
namespace {

class LookedUpList {
 public:
  using Table = sparse::PageLookup;

  __device__ LookedUpList(const sparse::Queries& queries, const Table& table, int row)
      : table_(table), pages_(table.pages_of(row)), tokens_(queries.slots.row<const int>(row)) {}

  [[nodiscard]] __device__ int slot_at(int place) const { return table_.slot_of(pages_, tokens_[place]); }

 private:
  const Table& table_;
  Table::Pages pages_;
  const int* tokens_;
};

}  // namespace

void attend_looking_up(const SparseAttention& op, const PageTable& table, const Launch& launch) {
  const auto launch_job = [&](const sparse::Job& job) {
    sparse::launch_lists<attention::BlockShape<Bf16, 256, false>, LookedUpList>(
        job, sparse::PageLookup::of(table), launch);
  };
  if (launch.variant.starts_with("split")) return sparse::launch_split(op, launch, launch_job);
  launch_job(sparse::walking_job(op));
}

}  // namespace samebits::contract

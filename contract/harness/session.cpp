#include "harness/session.hpp"

#include <algorithm>
#include <bit>

#include "core/has_cuda.hpp"
#include "core/stream.hpp"

namespace samebits::contract {

Session::Session(Device device) : device_(device), current_(device) { stream_ = make_stream(device); }

void Session::run(const Call& call, std::string_view variant) {
  Launch launch{.stream = stream(), .variant = variant, .max_sms = max_sms_};
  launch.follows_small_kernel = max_sms_ > 0;  // So that some trials of each variant take the hint.
  if (const std::size_t bytes = call.plan(launch).workspace_bytes; bytes > 0)
    launch.workspace = workspace(bytes);
  call.run(launch);
}

void Session::copy(const TensorView& source, const TensorView& target) const {
  samebits::copy(source, target, stream());
}

TensorView Session::scratch(DType dtype, const Dims& shape) { return borrow(dtype, shape, false); }

std::span<std::byte> Session::workspace(std::size_t bytes) {
  return {scratch(DType::u8, {static_cast<std::int64_t>(bytes)}).as<std::byte>(), bytes};
}

TensorView Session::snapshot(const TensorView& view) {
  const TensorView kept = borrow(view.dtype, view.shape, true);
  if (!capturing_) copy(view, kept);
  return kept;
}

TensorView Session::borrow(DType dtype, const Dims& shape, bool is_snapshot) {
  const std::int64_t bytes = shape.product() * static_cast<std::int64_t>(size_of(dtype));
  if (blocks_.size() == loans_.size()) blocks_.emplace_back(DType::u8, Dims{0}, device_);
  Tensor& block = blocks_[loans_.size()];
  if (const std::int64_t needed = bytes + 2 * kGuardBytes; block.view().elements() < needed) {
    outgrown_.push_back(std::move(block));
    block = Tensor(DType::u8, {static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(needed))}, device_);
  }
  loans_.push_back({block.as<std::byte>() + kGuardBytes, bytes, is_snapshot});
  if (!capturing_) poison(loans_.back());
  return TensorView::packed(loans_.back().data, dtype, shape, device_);
}

void Session::poison(const Loan& loan) const {
  fill_bytes(bytes_at(loan.data - kGuardBytes, loan.bytes + 2 * kGuardBytes, device_), kPoison, stream());
}

void Session::begin_trial(int max_sms) {
  loans_.clear();
  max_sms_ = max_sms;
  capturing_ = false;
}

std::vector<Region> Session::guards() const {
  std::vector<Region> regions;
  for (const Loan& loan : loans_) {
    regions.push_back(poison_region(loan.data - kGuardBytes, kGuardBytes));
    regions.push_back(poison_region(loan.data + loan.bytes, kGuardBytes));
  }
  return regions;
}

std::function<void()> Session::record(const std::function<void()>& body) {
  begin_trial();
  body();  // Sizes the blocks, and takes the snapshots.
  const std::vector<Loan> loans = loans_;
  std::function<void()> launch = [this, body] {
    begin_trial();
    capturing_ = true;
    body();
    capturing_ = false;
  };
  launch = capture_graph(device_, stream(), launch);
  return [this, loans, launch] {
    loans_ = loans;
    for (const Loan& loan : loans) {
      if (!loan.is_snapshot) poison(loan);
    }
    launch();
  };
}

void Session::restore(std::span<const Region> regions) const {
  if constexpr (kHasCuda) {
    if (device_.is_cuda()) return visit_on_gpu(regions, nullptr, stream());
  }
  for (const Region& region : regions) visit(region, true, 0, 1);
}

std::vector<Difference> Session::compare(std::span<const Region> regions) {
  std::vector<Difference> found(regions.size());
  if constexpr (kHasCuda) {
    if (device_.is_cuda()) {
      const TensorView on_host = bytes_at(found.data(), found.size() * sizeof(Difference), Device::cpu());
      if (differences_.view().data == nullptr || differences_.view().elements() < on_host.elements()) {
        differences_ = Tensor(DType::u8, {2 * on_host.elements()}, device_);
      }
      const TensorView on_gpu = differences_.view().slice(0, 0, on_host.elements());
      fill_bytes(on_gpu, 0, stream());
      visit_on_gpu(regions, on_gpu.as<Difference>(), stream());
      copy(on_gpu, on_host);
      return found;
    }
  }
  std::ranges::transform(regions, found.begin(),
                         [](const Region& region) { return visit(region, false, 0, 1); });
  return found;
}

}  // namespace samebits::contract

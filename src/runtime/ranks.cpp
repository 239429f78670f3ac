#include "runtime/ranks.hpp"

#include <algorithm>
#include <utility>

#include "core/free_memory.hpp"
#include "core/gpu.hpp"
#include "core/refuse.hpp"
#include "runtime/links.hpp"
#include "runtime/nccl.hpp"
#include "samebits/hardware.hpp"

namespace samebits {
namespace {

std::span<std::byte> bytes_of(const TensorView& packed) {
  return {packed.as<std::byte>(), packed.span_bytes()};
}

enum Outcome : char { kFound = '=', kRefused = 'r', kDeviceFailed = 'd' };

}  // namespace

Ranks::Ranks() = default;
Ranks::~Ranks() = default;

const Ranks& Ranks::alone() {
  static const Ranks one;
  return one;
}

Ranks::Ranks(Membership membership, std::vector<Link> links) : own_(std::move(membership)) {
  if (links.empty()) return;
  if (own_.device.is_cuda()) nccl_ = std::make_unique<Nccl>(own_.device);
  links_ = std::make_unique<Links>(own_.rank, std::move(links), [this] {
    if (nccl_) nccl_->abort();
  });
  agree_on("build", [this] {
    require_usable(own_.device);
    if (nccl_) nccl_->load(own_.nccl_library);
    return fmt::format("{} on a {} with profile {}", own_.build, nccl_ ? "GPU" : "CPU",
                       arithmetic_profile(own_.device));
  });
  if (nccl_) nccl_->join(of_first(rank() == 0 ? nccl_->make_id() : Nccl::UniqueId{}), rank(), size());
}

std::size_t Ranks::obtainable_bytes(Device device) const {
  return samebits::obtainable_bytes(device) / (device.is_cuda() || !own_.on_one_machine ? 1 : size());
}

void Ranks::begin_collective(std::size_t bytes) const {
  require_alive();
  ++traffic_.collectives;
  traffic_.received_bytes += static_cast<std::int64_t>(bytes - bytes / size());
}

void Ranks::all_gather(const TensorView& all, Stream stream) const {
  const std::size_t each = all.span_bytes() / size();
  begin_collective(all.span_bytes());
  if (nccl_) return nccl_->all_gather(all.as<std::byte>(), each, stream);
  if (links_) return gather_on_host(bytes_of(all));
  const std::int64_t own = all.shape[0] / size();
  fill_bytes(all.slice(0, 0, rank() * own), 0, stream);
  fill_bytes(all.slice(0, (rank() + 1) * own, all.shape[0] - (rank() + 1) * own), 0, stream);
}

void Ranks::all_to_all(const TensorView& sent, const TensorView& received, Stream stream) const {
  const std::size_t each = sent.span_bytes() / size();
  begin_collective(sent.span_bytes());
  if (nccl_) return nccl_->all_to_all(sent.as<std::byte>(), received.as<std::byte>(), each, stream);
  links_ ? exchange_on_host(bytes_of(sent), bytes_of(received)) : fill_bytes(received, 0, stream);
}

void Ranks::overlay(const TensorView& all, Stream stream) const {
  const std::span words(all.as<std::uint32_t>(), all.span_bytes() / sizeof(std::uint32_t));
  begin_collective(2 * words.size_bytes());  // Parts are added, and then gathered.
  if (nccl_) return nccl_->add_all(words.data(), words.size(), stream);
  if (!links_) return;
  if (rank() > 0) links_->send(0, bytes_of(all));
  std::vector<std::uint32_t> theirs(rank() == 0 ? words.size() : 0);
  for (int peer = 1; peer < size() && rank() == 0; ++peer) {
    links_->receive(peer, std::as_writable_bytes(std::span(theirs)));
    std::ranges::transform(words, theirs, words.begin(), std::plus());
  }
  broadcast(bytes_of(all));
}

void Ranks::broadcast(std::span<std::byte> bytes) const {
  if (!links_) return;
  if (rank() > 0) return links_->receive(0, bytes);
  for (int peer = 1; peer < size(); ++peer) links_->send(peer, bytes);
}

void Ranks::gather_on_host(std::span<std::byte> all) const {
  if (!links_) return;
  const std::size_t each = all.size() / size();
  if (rank() > 0) {
    links_->send(0, all.subspan(rank() * each, each));
  } else {
    for (int peer = 1; peer < size(); ++peer) links_->receive(peer, all.subspan(peer * each, each));
  }
  broadcast(all);
}

// Rank 0 passes everything on.
void Ranks::exchange_on_host(std::span<const std::byte> sent, std::span<std::byte> received) const {
  if (rank() > 0) {
    links_->send(0, sent);
    return links_->receive(0, received);
  }
  const std::size_t each = sent.size() / size();
  std::vector<std::vector<std::byte>> from(size(), std::vector(sent.begin(), sent.end()));
  for (int peer = 1; peer < size(); ++peer) links_->receive(peer, from[peer]);
  for (int target = size() - 1; target >= 0; --target) {
    for (int source = 0; source < size(); ++source)
      std::ranges::copy(std::span(from[source]).subspan(target * each, each),
                        received.subspan(source * each).begin());
    if (target > 0) links_->send(target, received);
  }
}

std::int64_t Ranks::least(std::int64_t value) const {
  std::vector<std::int64_t> all(size(), value);
  gather_on_host(std::as_writable_bytes(std::span(all)));
  return std::ranges::min(all);
}

std::vector<std::string> Ranks::of_all(const std::string& text) const {
  const std::int64_t longest = -least(-std::ssize(text));
  std::string all(size() * (longest + 1), '\0');
  all.replace(rank() * (longest + 1), text.size(), text);
  gather_on_host(std::as_writable_bytes(std::span(all)));
  std::vector<std::string> texts;
  texts.reserve(size());
  for (int peer = 0; peer < size(); ++peer) texts.emplace_back(&all[peer * (longest + 1)]);
  return texts;
}

void Ranks::agree_on(const std::string& what, const std::function<std::string()>& find) const {
  std::string own;
  try {
    own = char{kFound} + find();
  } catch (const DeviceError& error) {
    own = char{kDeviceFailed} + std::string(error.what());
  } catch (const Error& error) {
    own = char{kRefused} + std::string(error.what());
  }
  const std::vector<std::string> all = of_all(own);
  try {  // A rank that refuses may leave, so all must first have heard why.
    static_cast<void>(least(0));
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the next collective throws it again.
  }
  const bool is_shared = std::ranges::count(all, own) == size();
  for (int peer = 0; peer < size(); ++peer) {
    const std::string said = (is_shared ? "" : fmt::format("rank {}: ", peer)) + all[peer].substr(1);
    if (all[peer].front() == kDeviceFailed) throw DeviceError(said);
    if (all[peer].front() == kRefused) throw InvalidArgument(said);
  }
  for (int peer = 1; peer < size(); ++peer) {
    if (all[peer] != all[0])
      refuse("the ranks' {} must be the same, but rank 0 has {} and rank {} has {}", what, all[0].substr(1),
             peer, all[peer].substr(1));
  }
}

// It outlasts the wait for a pulse, which names a stopped process more plainly.
Ranks::Deadline::Deadline(const Ranks& ranks, double seconds) : links_(ranks.links_.get()) {
  const double slowest = ranks.own_.device.is_cuda() ? 20 : 1e7;  // Times an H100's time.
  if (links_ != nullptr)
    links_->set_deadline(Links::kSilentSeconds + 2 + static_cast<int>(std::min(seconds * slowest, 1e9)));
}

Ranks::Deadline::~Deadline() {
  if (links_ != nullptr) links_->set_deadline(0);
}

void Ranks::fail(const std::string& reason) const {
  if (links_) links_->fail(reason);
}

bool Ranks::has_failed() const { return links_ && links_->has_failed(); }

void Ranks::require_alive() const {
  if (links_) links_->require_alive();
}

}  // namespace samebits

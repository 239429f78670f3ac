#include "runtime/links.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <utility>

#include "core/refuse.hpp"

namespace samebits {

Links::Links(int rank, std::vector<Link> links, std::function<void()> on_failure)
    : rank_(rank),
      links_(std::move(links)),
      on_failure_(std::move(on_failure)),
      process_(getpid()),
      watcher_([this] { watch(); }) {}

Links::~Links() {
  if (getpid() == process_) {
    end("the ranks have ended");
    watcher_.join();
  } else {
    new (&watcher_) std::thread;  // A forked process has no such thread to join.
  }
  for (const Link& link : links_) {
    close(link.data);
    close(link.pulse);
  }
}

void Links::send(int peer, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    require_alive();
    const ssize_t count = ::send(to(peer).data, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count > 0) {
      bytes = bytes.subspan(count);
    } else if (errno != EINTR) {
      lose(peer);
    }
  }
}

void Links::receive(int peer, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    require_alive();
    const ssize_t count = recv(to(peer).data, bytes.data(), bytes.size(), MSG_WAITALL);
    if (count > 0) {
      bytes = bytes.subspan(count);
    } else if (count == 0 || errno != EINTR) {
      lose(peer);
    }
  }
}

void Links::fail(const std::string& reason) {
  if (rank_ > 0) ::send(to(0).pulse, reason.data(), reason.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  end(fmt::format("rank {} failed: {}", rank_, reason));
  shutdown(links_.front().pulse, SHUT_RDWR);
}

void Links::require_alive() const {
  if (getpid() != process_) refuse("a forked process cannot use its parent's ranks");
  const std::scoped_lock lock(mutex_);  // What arrives while a hung rank is sought must not be used.
  if (!has_failed_) return;
  shutdown(links_.front().pulse, SHUT_RDWR);
  throw DeviceError(failure_);
}

void Links::end(const std::string& failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) return;
  failure_ = failure;
  has_failed_ = true;
  for (const Link& link : links_) {
    shutdown(link.pulse, rank_ == 0 ? SHUT_RDWR : SHUT_RD);
    shutdown(link.data, SHUT_RDWR);
  }
  on_failure_();
}

bool Links::listen_to(int peer) {
  const std::scoped_lock lock(mutex_);
  std::string heard;
  std::array<char, 4096> buffer{};
  ssize_t count = 0;
  while ((count = recv(to(peer).pulse, buffer.data(), buffer.size(), MSG_DONTWAIT)) > 0)
    heard.append(buffer.data(), count);
  const bool is_gone = count == 0 || (errno != EAGAIN && errno != EINTR);
  const bool has_pulse = std::erase(heard, '\0') > 0;
  if (!heard.empty()) end(fmt::format("rank {} failed: {}", peer, heard));
  if (is_gone) end(fmt::format("rank {} has died", peer));
  return has_pulse;
}

void Links::lose(int peer) {
  listen_to(peer);
  end(fmt::format("rank {} has died", peer));
}

// In a stalled step, all ranks wait alike. But once they abort their collectives, only the hung one still
// does.
void Links::name_hung_rank() {
  constexpr auto kPatience = std::chrono::seconds(5);
  const std::scoped_lock lock(mutex_);
  for (const Link& link : links_) shutdown(link.pulse, SHUT_WR);
  const auto until = std::chrono::steady_clock::now() + kPatience;
  for (int peer = 1; peer <= std::ssize(links_); ++peer) {
    pollfd pulse{.fd = to(peer).pulse, .events = POLLRDHUP};
    while (poll(&pulse, 1, 100) <= 0) {
      if (std::chrono::steady_clock::now() > until) return end(fmt::format("rank {} hangs in a step", peer));
    }
  }
  end("rank 0 hangs in a step, or the connection between the ranks' devices does");
}

// Only rank 0 judges silence, and in its own turns of this loop. So it may be suspended for any time.
void Links::watch() {
  std::vector<pollfd> pulses;
  pulses.reserve(links_.size());
  for (const Link& link : links_) pulses.push_back({.fd = link.pulse, .events = POLLRDHUP});
  std::vector<int> silent_seconds(links_.size());
  while (!has_failed_) {
    if (rank_ > 0) ::send(to(0).pulse, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (poll(pulses.data(), pulses.size(), 1000) < 0) continue;
    for (int i = 0; i < std::ssize(links_); ++i) {
      const int peer = rank_ == 0 ? i + 1 : 0;
      silent_seconds[i] = listen_to(peer) || rank_ > 0 ? 0 : silent_seconds[i] + 1;
      if (silent_seconds[i] == kSilentSeconds)
        end(fmt::format("rank {} has not answered for {} s", peer, kSilentSeconds));
    }
    if (int left = seconds_left_;
        rank_ == 0 && left > 0 && seconds_left_.compare_exchange_strong(left, left - 1) && left == 1)
      name_hung_rank();
  }
}

}  // namespace samebits

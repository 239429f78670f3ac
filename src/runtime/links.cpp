#include "runtime/links.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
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
}

void Links::require_alive() const {
  if (getpid() != process_) refuse("a forked process cannot use its parent's ranks");
  if (has_failed_) throw DeviceError(failure_);
}

void Links::end(const std::string& failure) {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) return;
  failure_ = failure;
  has_failed_ = true;
  for (const Link& link : links_) {
    shutdown(link.pulse, SHUT_RDWR);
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
  }
}

}  // namespace samebits

// The sockets between rank 0 and each other rank, and the watch on them.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace samebits {

// Two connected, blocking stream sockets.
struct Link {
  int data = -1;
  int pulse = -1;  // Towards rank 0: a zero byte each second, and the reason for a failure. It closes once
                   // the rank has noticed one.
};

// The first failure ends all links, and with them every wait. It is what all later calls throw.
class Links {
 public:
  static constexpr int kSilentSeconds = 20;

  // It takes the sockets: rank 0's to ranks 1 and up, or another rank's one. `on_failure` may run on any
  // thread.
  Links(int rank, std::vector<Link> links, std::function<void()> on_failure);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  void send(int peer, std::span<const std::byte> bytes);
  void receive(int peer, std::span<std::byte> bytes);

  // On rank 0: unless it is set again within so many seconds, a rank is taken to hang. Zero is no limit.
  void set_deadline(int seconds) { seconds_left_ = seconds; }

  // For a failure of this rank's own.
  void fail(const std::string& reason);
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  // Throws DeviceError. It also refuses a forked process, which shares the sockets.
  void require_alive() const;

 private:
  [[nodiscard]] const Link& to(int peer) const { return links_[rank_ == 0 ? peer - 1 : 0]; }
  void end(const std::string& failure);
  // Reads its pulse. Says whether there was any.
  bool listen_to(int peer);
  void lose(int peer);
  void name_hung_rank();
  void watch();

  int rank_;
  std::vector<Link> links_;
  std::function<void()> on_failure_;
  pid_t process_;
  mutable std::recursive_mutex mutex_;
  std::atomic<int> seconds_left_ = 0;
  std::string failure_;
  std::atomic<bool> has_failed_ = false;
  std::thread watcher_;
};

}  // namespace samebits

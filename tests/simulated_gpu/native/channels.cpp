#include "channels.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <map>
#include <thread>

namespace {

const size_t kCallBytes = 128;  // more than any call's description
const int kMicrosecondsBetweenTries = 5000;

// A name that begins with a zero byte belongs to no file, and ends with its process.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address = {};
  address.sun_family = AF_UNIX;
  std::string path = name + "-" + std::to_string(rank);
  path.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

int new_socket() {
  int created = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (created < 0) fail(std::string("NCCL cannot open a socket: ") + std::strerror(errno));
  return created;
}

bool move_all(int socket, bool is_send, void* start, size_t size) {
  char* next = static_cast<char*>(start);
  while (size > 0) {
    ssize_t moved = is_send ? send(socket, next, size, MSG_NOSIGNAL) : recv(socket, next, size, 0);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return false;
    next += moved;
    size -= moved;
  }
  return true;
}

bool write_all(int socket, void* start, size_t size) { return move_all(socket, true, start, size); }

bool read_all(int socket, void* start, size_t size) { return move_all(socket, false, start, size); }

int connect_to(const sockaddr_un& address, int own_rank) {
  int channel = new_socket();
  while (connect(channel, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    usleep(kMicrosecondsBetweenTries);
  }
  write_all(channel, &own_rank, sizeof own_rank);
  return channel;
}

bool receive(const Transfer& transfer) {
  char call[kCallBytes] = {};
  transfer.call.copy(call, kCallBytes - 1);
  if (!write_all(transfer.socket, call, kCallBytes)) return false;
  return read_all(transfer.socket, transfer.start, transfer.size);
}

bool send_when_asked(const Transfer& transfer) {
  char peers_call[kCallBytes];
  if (!read_all(transfer.socket, peers_call, kCallBytes)) return false;
  if (transfer.call != peers_call) {
    fail("The ranks disagree: this one's " + transfer.call + " meets another's " + peers_call + ".");
  }
  return write_all(transfer.socket, transfer.start, transfer.size);
}

}  // namespace

Channels connect_ranks(const std::string& name, int rank, int ranks) {
  int listener = new_socket();
  sockaddr_un own_address = address_of(name, rank);
  if (bind(listener, reinterpret_cast<sockaddr*>(&own_address), sizeof own_address) != 0) {
    fail("Two processes have joined a communicator as its rank " + std::to_string(rank) + ".");
  }
  listen(listener, ranks);

  Channels channels;
  for (int peer = 0; peer < ranks; peer++) {
    channels.to.push_back(connect_to(address_of(name, peer), rank));
  }
  channels.from.resize(ranks, -1);
  for (int accepted = 0; accepted < ranks; accepted++) {
    int channel = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    int peer;
    if (read_all(channel, &peer, sizeof peer)) channels.from.at(peer) = channel;
  }
  close(listener);
  return channels;
}

void shut_down(const Channels& channels) {
  for (int channel : channels.to) shutdown(channel, SHUT_RDWR);
  for (int channel : channels.from) shutdown(channel, SHUT_RDWR);
}

bool exchange(const std::vector<Transfer>& transfers) {
  std::map<int, std::vector<Transfer>> queues;
  for (const Transfer& transfer : transfers) queues[transfer.socket].push_back(transfer);

  std::atomic<bool> all_arrived = true;
  auto work_off = [&all_arrived](const std::vector<Transfer>& queue) {
    for (const Transfer& transfer : queue) {
      bool arrived = transfer.is_send ? send_when_asked(transfer) : receive(transfer);
      if (!arrived) all_arrived = false;
    }
  };
  std::vector<std::thread> threads;
  for (const auto& [socket, queue] : queues) threads.emplace_back(work_off, queue);
  for (std::thread& thread : threads) thread.join();
  return all_arrived;
}

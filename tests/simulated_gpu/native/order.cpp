#include "order.h"

#include <algorithm>
#include <deque>
#include <mutex>

namespace {

struct Access {
  std::string work;
  const char* start;
  const char* end;
  Use use;
  long tick;  // its stream's own count, after it
};

struct Stream {
  Clock clock;
  std::deque<Access> accesses;  // that the host has not waited for, oldest first
};

std::mutex& mutex = *new std::mutex;
std::map<cudaStream_t, Stream>& streams = *new std::map<cudaStream_t, Stream>;
Clock& host_clock = *new Clock;

cudaStream_t canonical(cudaStream_t stream) {
  bool is_default = stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? nullptr : stream;
}

void advance(Clock& clock, const Clock& other) {
  for (const auto& [stream, tick] : other) clock[stream] = std::max(clock[stream], tick);
}

bool conflict(const Access& first, const Access& second) {
  bool overlap = first.start < second.end && second.start < first.end;
  return overlap && (first.use == Use::kWrite || second.use == Use::kWrite);
}

std::string describe(const Access& access) {
  return access.work + (access.use == Use::kWrite ? " writes" : " reads");
}

void check_against(const Access& access, const Stream& other, long ended) {
  for (auto earlier = other.accesses.rbegin(); earlier != other.accesses.rend(); ++earlier) {
    if (earlier->tick <= ended) return;
    if (conflict(access, *earlier)) {
      fail("Race: " + describe(access) + " memory that " + describe(*earlier) +
           " on another stream, and has not waited for it.");
    }
  }
}

void forget_what_has_ended() {
  for (auto& [handle, stream] : streams) {
    while (!stream.accesses.empty() && stream.accesses.front().tick <= host_clock[handle]) {
      stream.accesses.pop_front();
    }
  }
}

}  // namespace

void note_access(const std::string& work, const void* start, size_t size, Use use,
                 cudaStream_t stream) {
  if (size == 0) return;
  std::lock_guard lock(mutex);
  stream = canonical(stream);
  Stream& own = streams[stream];
  const char* first_byte = static_cast<const char*>(start);
  Access access = {work, first_byte, first_byte + size, use, ++own.clock[stream]};
  for (const auto& [handle, other] : streams) {
    if (handle != stream) check_against(access, other, own.clock[handle]);
  }
  own.accesses.push_back(access);
}

Moment moment_of(cudaStream_t stream) {
  std::lock_guard lock(mutex);
  stream = canonical(stream);
  return {stream, streams[stream].clock};
}

void stream_waits_for(cudaStream_t stream, const Moment& moment) {
  std::lock_guard lock(mutex);
  advance(streams[canonical(stream)].clock, moment.clock);
}

void host_waits_for(const Moment& moment) {
  std::lock_guard lock(mutex);
  count(kHostWaits);
  advance(host_clock, moment.clock);
  forget_what_has_ended();
}

void host_waits_for_all() {
  std::lock_guard lock(mutex);
  count(kHostWaits);
  for (const auto& [handle, stream] : streams) advance(host_clock, stream.clock);
  forget_what_has_ended();
}

bool has_passed(const Moment& moment) {
  std::lock_guard lock(mutex);
  auto own_tick = moment.clock.find(moment.stream);
  if (own_tick == moment.clock.end()) return true;  // the stream had done nothing yet
  long ended = std::max(host_clock[moment.stream], streams[nullptr].clock[moment.stream]);
  return own_tick->second <= ended;
}

EXPORT void simulator_note_access(const char* work, const void* start, size_t size, int writes,
                                  cudaStream_t stream) {
  note_access(work, start, size, writes ? Use::kWrite : Use::kRead, stream);
}

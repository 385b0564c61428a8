// The order of work among streams, and the races that it leaves open.
//
// All work is really done at once. But it counts as unfinished for every other stream, until that
// stream or the host has waited for it. Vector clocks keep track of who has waited for what.
#pragma once

#include <map>

#include "common.h"

// For each stream, the number of its accesses that are known to have ended.
using Clock = std::map<cudaStream_t, long>;

// A point in a stream's work, which is what an event records.
struct Moment {
  cudaStream_t stream = nullptr;
  Clock clock;
};

enum class Use { kRead, kWrite };

// Notes that work on the stream uses this memory. Fails if that races with another stream's work.
void note_access(const std::string& work, const void* start, size_t size, Use use,
                 cudaStream_t stream);

Moment moment_of(cudaStream_t stream);

void stream_waits_for(cudaStream_t stream, const Moment& moment);

void host_waits_for(const Moment& moment);

void host_waits_for_all();

// Work on a side stream ends as late as it can: once the default stream or the host waits for it.
bool has_passed(const Moment& moment);

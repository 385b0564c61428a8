// NCCL's collectives, sends and receives.
#include <algorithm>
#include <cstring>

#include "communicators.h"
#include "order.h"
#include "reduce.h"

namespace {

// The sends and receives between ncclGroupStart and ncclGroupEnd, which run together.
thread_local int group_depth = 0;
thread_local bool group_has_transfers = false;
thread_local std::vector<Transfer> grouped_transfers;

// One call. Each rank gets one part from every rank.
struct Collective {
  std::string name;  // with the operation or the root, on which ranks must agree too
  size_t elements;  // in a part
  Type type;
  Communicator* communicator;
  cudaStream_t stream;

  size_t part_bytes() const { return elements * size_of(type); }

  size_t all_bytes() const { return part_bytes() * communicator->ranks; }

  std::string description() const {
    return name + " of " + std::to_string(elements) + " x " + name_of(type);
  }

  void launch(const void* input, size_t input_bytes, void* output, size_t output_bytes) const {
    count(kCollectives);
    count(kCollectiveBytes, std::max(input_bytes, output_bytes));
    note_access(description(), input, input_bytes, Use::kRead, stream);
    note_access(description(), output, output_bytes, Use::kWrite, stream);
  }

  // Sends each peer the part at `input + peer * stride`, and receives the peers' parts in order.
  Result trade(char* input, size_t stride, std::vector<char>& parts) const {
    const Channels& channels = communicator->channels;
    parts.resize(all_bytes());
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < communicator->ranks; peer++) {
      char* sent = input + peer * stride;
      char* received = parts.data() + peer * part_bytes();
      transfers.push_back({channels.to[peer], true, sent, part_bytes(), description()});
      transfers.push_back({channels.from[peer], false, received, part_bytes(), description()});
    }
    return exchange_with_peers(transfers);
  }

  Result gather(char* input, size_t stride, char* output) const {
    if (!settings().has_values) return kOk;
    std::vector<char> parts;
    if (Result error = trade(input, stride, parts)) return error;
    std::copy(parts.begin(), parts.end(), output);
    return kOk;
  }

  Result reduce(char* input, size_t stride, Operation operation, char* output) const {
    if (!settings().has_values) return kOk;
    std::vector<char> parts;
    if (Result error = trade(input, stride, parts)) return error;
    reduce_parts(parts.data(), communicator->ranks, elements, type, operation, output);
    return kOk;
  }
};

}  // namespace

EXPORT Result ncclAllReduce(char* input, char* output, size_t elements, Type type,
                            Operation operation, Communicator* communicator, cudaStream_t stream) {
  std::string name = "an all-reduce to the " + name_of(operation);
  Collective call = {name, elements, type, communicator, stream};
  call.launch(input, call.part_bytes(), output, call.part_bytes());
  return call.reduce(input, 0, operation, output);
}

EXPORT Result ncclReduceScatter(char* input, char* output, size_t elements, Type type,
                                Operation operation, Communicator* communicator,
                                cudaStream_t stream) {
  std::string name = "a reduce-scatter to the " + name_of(operation);
  Collective call = {name, elements, type, communicator, stream};
  call.launch(input, call.all_bytes(), output, call.part_bytes());
  return call.reduce(input, call.part_bytes(), operation, output);
}

EXPORT Result ncclAllGather(char* input, char* output, size_t elements, Type type,
                            Communicator* communicator, cudaStream_t stream) {
  Collective call = {"an all-gather", elements, type, communicator, stream};
  size_t before = communicator->rank * call.part_bytes();
  if (input != output + before) {
    call.launch(input, call.part_bytes(), output, call.all_bytes());
    return call.gather(input, 0, output);
  }
  // In place, a rank's own part is only read.
  size_t after = call.all_bytes() - before - call.part_bytes();
  call.launch(output, call.all_bytes(), output, before);
  note_access(call.description(), input + call.part_bytes(), after, Use::kWrite, stream);
  return call.gather(input, 0, output);
}

EXPORT Result ncclAlltoAll(char* input, char* output, size_t elements, Type type,
                           Communicator* communicator, cudaStream_t stream) {
  Collective call = {"an all-to-all", elements, type, communicator, stream};
  call.launch(input, call.all_bytes(), output, call.all_bytes());
  return call.gather(input, call.part_bytes(), output);
}

EXPORT Result ncclBcast(char* buffer, size_t elements, Type type, int root,
                        Communicator* communicator, cudaStream_t stream) {
  std::string name = "a broadcast from rank " + std::to_string(root);
  Collective call = {name, elements, type, communicator, stream};
  size_t written = communicator->rank == root ? 0 : call.part_bytes();
  call.launch(buffer, call.part_bytes(), buffer, written);
  if (!settings().has_values) return kOk;
  std::vector<char> parts;
  if (Result error = call.trade(buffer, 0, parts)) return error;
  std::copy_n(parts.data() + root * call.part_bytes(), written, buffer);
  return kOk;
}

EXPORT Result ncclGroupStart() {
  group_depth++;
  return kOk;
}

EXPORT Result ncclGroupEnd() {
  group_depth--;
  if (group_depth > 0 || !group_has_transfers) return kOk;
  count(kCollectives);  // as one, since that is how torch makes an uneven all-to-all
  group_has_transfers = false;
  std::vector<Transfer> transfers;
  transfers.swap(grouped_transfers);
  return exchange_with_peers(transfers);
}

namespace {

Result transfer(bool is_send, char* buffer, const Collective& call, int peer) {
  Use use = is_send ? Use::kRead : Use::kWrite;
  note_access(call.description(), buffer, call.part_bytes(), use, call.stream);
  if (is_send) count(kCollectiveBytes, call.part_bytes());

  ncclGroupStart();
  group_has_transfers = true;
  if (settings().has_values) {
    const Channels& channels = call.communicator->channels;
    int socket = is_send ? channels.to.at(peer) : channels.from.at(peer);
    grouped_transfers.push_back({socket, is_send, buffer, call.part_bytes(), call.description()});
  }
  return ncclGroupEnd();
}

}  // namespace

EXPORT Result ncclSend(char* buffer, size_t elements, Type type, int peer,
                       Communicator* communicator, cudaStream_t stream) {
  return transfer(true, buffer, {"a transfer", elements, type, communicator, stream}, peer);
}

EXPORT Result ncclRecv(char* buffer, size_t elements, Type type, int peer,
                       Communicator* communicator, cudaStream_t stream) {
  return transfer(false, buffer, {"a transfer", elements, type, communicator, stream}, peer);
}

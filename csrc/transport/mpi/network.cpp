#include "transport/mpi/network.hpp"

namespace rondel {

MpiLink::MpiLink(MpiLibrary& mpi, MpiLibrary::Handle comm, int peer, Device& cpu,
                 std::uint64_t& bytes_sent)
    : mpi_(mpi), comm_(comm), peer_(peer), cpu_(cpu), bytes_sent_(bytes_sent) {}

MpiLink::~MpiLink() {
  // Only a failure leaves requests behind. MPI may go on using their buffers, so those are leaked.
  for (Queue* queue : {&sends_, &receives_}) {
    for (Message& message : queue->messages) {
      if (!message.active) continue;
      if (queue == &receives_) mpi_.cancel(message.request);
      new Memory(std::move(message.staging));
    }
  }
}

std::byte* MpiLink::stage(Message& message, std::size_t bytes) {
  if (message.capacity < bytes) {
    message.staging = cpu_.allocate(bytes);
    message.capacity = bytes;
  }
  return message.staging.get();
}

bool MpiLink::complete(Message& message) {
  if (!message.active) return true;
  message.active = false;  // a test that fails has freed the request too
  message.active = !mpi_.test(message.request);
  return !message.active;
}

bool MpiLink::start_send(Range data) {
  if (sends_.full()) return false;
  Message& message = sends_.push();
  message.data = data.head().data();
  if (!data.contiguous()) {
    message.data = stage(message, data.bytes());
    cpu_.copy({message.data, data.bytes()}, data);
  }
  message.request = mpi_.send(comm_, peer_, message.data, data.bytes());
  message.active = true;
  bytes_sent_ += data.bytes();
  return true;
}

bool MpiLink::finish_send() {
  if (!complete(sends_.front())) return false;
  ++sends_.finished;
  return true;
}

bool MpiLink::start_receive(std::size_t bytes, std::byte* landing) {
  if (receives_.full()) return false;
  Message& message = receives_.push();
  message.data = landing ? landing : stage(message, bytes);
  message.request = mpi_.receive(comm_, peer_, message.data, bytes);
  message.active = true;
  return true;
}

std::byte* MpiLink::arrived() {
  return complete(receives_.front()) ? receives_.front().data : nullptr;
}

void MpiLink::finish_receive() { ++receives_.finished; }

}  // namespace rondel

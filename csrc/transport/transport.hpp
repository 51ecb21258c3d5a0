// All that the executor knows about moving data. No call blocks: each returns whether it made
// progress, and is tried again later if it did not. One thread uses a transport at a time.
//
// Three classes implement `Transport`. `HostTransport` (host.hpp) moves host memory, and `GpuRoute`
// picks NCCL (nccl.hpp) or staging through the host (staging.hpp) for a GPU's memory.
//
// A new way between hosts is one new folder beside mpi/ and tcp/. That folder implements `Network`
// (network.hpp) and the `Link` below. A function in bindings/ shows it to Python, where
// `Bootstrap.network()` chooses it. `HostTransport` then uses it for every peer that shares no
// memory with this rank.
#pragma once

#include <cstdint>

#include "device/buffer.hpp"

namespace rondel {

// Both directions between this rank and one peer. Messages have no tags, and keep their order.
class Link {
 public:
  virtual ~Link() = default;

  // Starts a send, unless the link is full.
  virtual bool start_send(Range data) = 0;
  // Retires the oldest send, if its memory may be changed again.
  virtual bool finish_send() = 0;

  // In place of a send, a link may let the peer read the data where it lies. The data must then
  // stay as it is until the peer has taken it. `lend` returns a ticket, or 0 if the link is full.
  virtual bool can_lend(Range) const { return false; }
  virtual std::uint64_t lend(Range) { return 0; }
  virtual bool is_returned(std::uint64_t) { return true; }

  // Makes room for a message of up to `bytes`, unless the link is full. The link may put it
  // straight into `landing`, if that is not null.
  virtual bool start_receive(std::size_t bytes, std::byte* landing) = 0;
  // Where the oldest message is, or null if it has not come yet.
  virtual std::byte* arrived() = 0;
  // Retires the oldest message, once the work that reads it has been given to the device.
  virtual void finish_receive() = 0;

  // The driver is about to sleep, so a link that can ring its doorbell gets ready to. Returns
  // whether there is news already.
  virtual bool listen() { return false; }
};

// How the executor must pipeline. It is the same on every rank.
struct Pace {
  std::size_t chunk_bytes;  // the largest message; a multiple of every dtype's size
  int window;               // how many ticks of the pipeline may be open; 1 is lock step
};

class Transport {
 public:
  virtual ~Transport() = default;
  virtual Link& link(int peer) = 0;
  virtual Pace pace() const = 0;
  // The executor calls this after each batch of starts, for transports that launch them together
  // or pass them on in parts. Returns whether it made progress.
  virtual bool flush() { return false; }
};

}  // namespace rondel

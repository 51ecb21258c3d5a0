// One rank's description of a collective call: all that ranks must agree on, and where it was made.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/collective_spec.hpp"
#include "engine/hash.hpp"

namespace rondel {

// What a call on many tensors holds, such as a bucket. It is made once, and used at every step.
struct Manifest {
  Manifest(std::vector<std::string> entries, std::vector<std::uint64_t> bytes)
      : entries(std::move(entries)), bytes(std::move(bytes)) {
    for (const std::string& entry : this->entries) hash.add(entry);
    for (const std::uint64_t size : this->bytes) hash.add(size);
  }

  std::vector<std::string> entries;  // as errors show them: "fc.weight float32 [10, 512]"
  std::vector<std::uint64_t> bytes;  // of each tensor; the entries may say more
  Hash hash;
};

// What Rondel's own calls say about themselves beside their names: see _collectives/labels.py.
// The engine only carries these fields, to the timeline and into errors. Ranks do not compare them.
struct Label {
  std::string role;
  std::int64_t optimizer = -1, bucket = -1;  // -1 if the call belongs to none
  std::int64_t part = 0;
  std::string remedy;
};

struct Call {
  CollectiveSpec spec;
  std::optional<std::string> name;
  std::uint64_t number = 0;  // counts unnamed calls
  std::vector<std::uint64_t> shape;
  std::shared_ptr<const Manifest> manifest;
  std::int64_t step = -1;  // of the optimizer whose gradients these are
  std::uint64_t flag_words = 0;
  bool on_gpu = false;  // for a join: whether the rank could serve calls on a GPU
  std::shared_ptr<const std::string> site;  // "train.py:88"
  bool is_captured = false;                 // in a CUDA graph
  std::shared_ptr<const Label> label{};     // null for a user's call
  int exit_status = 0;  // A rank that leaves says with which status it is exiting.
  // A receive from any rank has a probe in each pair, which looks for that rank's send.
  bool is_probe = false;

  // Each rank decides alone how many rows it gives.
  bool rows_may_differ() const {
    return spec.gathers() ? !spec.equal_rows
                          : spec.kind == Kind::Alltoall || spec.kind == Kind::Scatter;
  }

  // Calls with the same key are meant for each other. Unnamed calls of all kinds share one count,
  // so that different kinds at the same point of a program are caught at once. Barriers do not,
  // since an asynchronous call may come before one on some ranks and after it on others.
  std::uint64_t key() const {
    if (is_probe) return Hash(wanted_key(), -1).value();
    if (name) return wanted_key();
    return Hash(shares_count() ? Kind::Allreduce : spec.kind, number, -1).value();
  }
  std::uint64_t wanted_key() const { return Hash(spec.kind, *name).value(); }
  bool shares_count() const { return spec.carries_data() || spec.in_order; }

  std::uint64_t signature() const {
    Hash hash(key(), spec.hash, shape.size(), step,
              4 * flag_words + 2 * is_captured + (on_gpu && spec.carries_data()));
    for (std::size_t axis = rows_may_differ(); axis < shape.size(); ++axis) hash.add(shape[axis]);
    if (manifest) hash.add(manifest->hash.value());
    return hash.value();
  }

  std::uint64_t row_bytes() const {
    std::uint64_t bytes = spec.item_bytes;
    for (std::size_t axis = 1; axis < shape.size(); ++axis) bytes *= shape[axis];
    return bytes;
  }
  std::uint64_t bytes() const { return row_bytes() * (shape.empty() ? 1 : shape[0]); }
  std::vector<std::uint64_t> bytes_of_each() const {
    return manifest ? manifest->bytes : std::vector{bytes()};
  }
};

}  // namespace rondel

// An algorithm is a pure function that returns one rank's Schedule.
//
//   block   a part of the data that travels as a whole; blocks never overlap
//   round   a send and the receive that meets it have the same round
//   step    one thing that a rank does with one block in one round
//
// A block's value is read from the input until the rank first receives it, and from the output
// after that. A block that has a place in both and is never received is copied across.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rondel {

enum class Action : std::int32_t { Send, Receive, Reduce };

struct Step {
  std::int32_t round;
  Action action;
  std::int32_t peer;
  std::int32_t block;
  // For Reduce: how many ranks' contributions this rank holds, and how many come in.
  std::int32_t own = 0;
  std::int32_t incoming = 0;
};

constexpr std::uint64_t kNowhere = ~std::uint64_t(0);

struct Block {  // all in elements
  std::uint64_t count;
  std::uint64_t input;
  std::uint64_t output;
};

struct Schedule {
  std::vector<Block> blocks;
  std::vector<Step> steps;  // by round, then block, with sends first

  // Puts the steps in that order, which both ends of every link then share.
  void sort();
};

// Blocks laid end to end, at the same place in the input and the output.
std::vector<Block> consecutive(std::span<const std::uint64_t> counts);

// `count` in nearly equal parts, the first ones longer. All but the last are multiples of `grain`.
std::vector<std::uint64_t> split(std::uint64_t count, int parts, std::uint64_t grain = 1);

// Block borders fall on cache lines, so that ranks and vectors do not straddle them.
constexpr std::uint64_t kGrain = 64;

}  // namespace rondel

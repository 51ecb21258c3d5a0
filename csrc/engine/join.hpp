// A rank that has run out of data joins. Until all have, it answers the others' calls with proxies.
#pragma once

#include "engine/exchange.hpp"
#include "engine/operation.hpp"

namespace rondel {

// The one flag that a proxy sets, so that a call with flags can tell that some rank has joined.
constexpr std::uint64_t kJoinedFlag = 128;

// This rank's part in a call that it has not made.
std::shared_ptr<Operation> proxy_for(Call call, const Operation& join);

// These give a proxy its data: the identity of its reduction, in pieces like the other ranks'.
void fill_on_host(Operation& proxy, Device& cpu);
Routine fill_on_gpu(Operation& proxy, Gpu& gpu);

// Once all have joined: the last is the one that missed the fewest calls, and then waited least.
Routine find_last(Operation& join, Exchange& exchange, const Topology& topology);

}  // namespace rondel

// Where in the user's program a call was made.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace rondel {

// Frames in files whose paths start like this are not the user's.
void skip_frames_in(std::string folder);

// This thread's calls get that site until it is unset, since a compiled step runs no user's line.
void set_call_site(std::optional<std::string> site);

// "train.py:88", or null on a thread that runs none of the user's code. Needs the GIL.
std::shared_ptr<const std::string> call_site();

}  // namespace rondel

// Where in the user's program a call was made.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace rondel {

// Frames in files whose paths start like this are not the user's.
void skip_frames_in(std::string folder);

// "train.py:88", or null on a thread that runs none of the user's code. Needs the GIL.
std::shared_ptr<const std::string> call_site();

}  // namespace rondel

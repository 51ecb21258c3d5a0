// Redirects one loaded library's calls of a function that it imports. Other libraries keep theirs.
#pragma once

#include <string_view>

namespace rondel {

// Returns whether a library with this file name is loaded, and now calls the replacement.
bool redirect_import(std::string_view library, std::string_view function, void* replacement);

}  // namespace rondel

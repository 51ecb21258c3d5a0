// Serves one library's large blocks of host memory from a `PagePool`.
//
// glibc cannot put an aligned block back into the hole that an equal one has left. So a program
// that frees and allocates whole gradients or weights in every step may hold several times what it
// uses. Fresh pages for every block would cure that, but can take longer than the rest of a step.
#pragma once

#include <cstddef>
#include <string_view>
#include <utility>

namespace rondel {

// Takes over the library's `posix_memalign` and `free`. Returns false if it does not import both.
// With `drops_pages`, a large block from outside the pool loses its pages when it is freed. That is
// wrong for a library that also takes scratch memory from `malloc`, which it would fault in again.
bool start_host_pool(std::string_view library, bool drops_pages);

// New blocks come from the C library again. The pool's own stay valid until they are freed.
void stop_host_pool();

// Lets the pool shrink to what the last steps have needed.
void count_step_in_host_pool();

// Returns the bytes in use, and those that are mapped.
std::pair<std::size_t, std::size_t> host_pool_bytes();

}  // namespace rondel

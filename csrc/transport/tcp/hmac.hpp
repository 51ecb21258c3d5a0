// HMAC (RFC 2104) over SHA-256 (FIPS 180-4). The core links no library that has them, and its
// threads must prove the job's secret without Python.
#pragma once

#include <array>
#include <string>
#include <string_view>

namespace rondel::tcp {

using Digest = std::array<unsigned char, 32>;

Digest hmac(std::string key, std::string_view message);
// Takes the same time wherever the digests differ.
bool are_equal(const Digest& one, const Digest& other);

}  // namespace rondel::tcp

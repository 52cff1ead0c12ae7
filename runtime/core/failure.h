// How the runtime reports a failed call.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace jaxsplice {

// Why a call failed. The handler adds the op's name.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `text` as valid UTF-8 with no NUL. Python could not otherwise decode the message.
inline std::string printable(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size();) {
    const auto byte = [&](size_t k) -> unsigned char {
      return i + k < text.size() ? text[i + k] : 0;
    };
    const unsigned char lead = byte(0);
    size_t length = lead == 0 ? 0 : lead < 0x80 ? 1 : 0;
    if (lead >= 0xC2 && lead <= 0xF4) length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    for (size_t k = 1; k < length; ++k) {
      const unsigned low = k > 1 ? 0x80 : lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
      const unsigned high = k > 1 ? 0xBF : lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
      if (byte(k) < low || byte(k) > high) length = 0;
    }
    out += length ? text.substr(i, length) : "?";
    i += length ? length : 1;
  }
  return out;
}

}  // namespace jaxsplice

// The native kernels as a program of their own, for builds that Python cannot load: another processor's,
// or one with sanitizers. It serves calls from remote.py. Compile it with -include of a file in isa/.
#include <cstdio>
#include <vector>

static void receive(void* to, i64 bytes) {
  if (bytes && std::fread(to, 1, bytes, stdin) != std::size_t(bytes)) std::exit(0);
}

static i64 number() {
  i64 value;
  receive(&value, sizeof value);
  return value;
}

int main() {
  for (;;) {
    // Each buffer is an allocation of its own, so that the sanitizer knows where it ends.
    std::vector<std::vector<char>> buffers(number());
    for (auto& buffer : buffers) {
      buffer.resize(number());
      receive(buffer.data(), buffer.size());
    }
    std::vector<i64> words(number());
    receive(words.data(), 8 * words.size());
    for (i64 addresses = number(); addresses > 0; addresses--) {
      i64& word = words[number()];
      word += reinterpret_cast<i64>(buffers[number()].data());
    }
    const i64* w = words.data();
    char reply[256] = {};  // a status, and a message
    if (w[0] == 0)
      reply[0] = specloom_run(w + 4, w[1], w[2], w[3], nullptr, nullptr, reply + 1, sizeof reply - 1);
    else
      specloom_write_rows(reinterpret_cast<void*>(w[1]), w[2], w[3], w[4], reinterpret_cast<void*>(w[5]), w[6]);
    std::fwrite(reply, 1, sizeof reply, stdout);
    for (auto& buffer : buffers)
      if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
    std::fflush(stdout);
  }
}

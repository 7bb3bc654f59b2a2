// Prints the most int8 multiply-adds a second that one x86 core issues, with no loads and no sums
// to widen. No exact kernel reaches it without VNNI.
#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512BW__)
#define VECTOR "zmm"
constexpr int kBytes = 64;
#else
#define VECTOR "ymm"
constexpr int kBytes = 32;
#endif
#if defined(__AVX512VNNI__)
#define MULTIPLY "vpdpbusd"
#elif defined(__AVXVNNI__)
#define MULTIPLY "{vex} vpdpbusd"
#else
#define MULTIPLY "vpmaddubsw"
#endif

int main() {
  constexpr int kRounds = 1 << 20;
  double best = 1e9;
  for (int trial = 0; trial < 100; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
      asm volatile(".irp i,0,1,2,3,4,5,6,7,8,9,10,11\n" MULTIPLY " %" VECTOR "15, %" VECTOR
                   "14, %" VECTOR "\\i\n.endr");
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count());
  }
  std::printf("%g", 12.0 * kBytes * kRounds / best);
}

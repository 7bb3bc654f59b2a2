// Runs AVX-VNNI's and AMX's instructions on a processor that lacks them, from the signal that each
// raises there. It follows Intel's manual, and aborts where the processor would fault.
#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

void demand(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "emulation: %s\n", what), std::abort();
}

// An instruction of the map 0F38, with a three-byte VEX prefix.
struct Instruction {
  int prefix, opcode, reg, rm, vvvv, length = 5;
  bool is_wide;
  uint8_t* address = nullptr;
  int64_t stride = 0;  // The scaled index.

  explicit Instruction(const greg_t* registers) {
    static constexpr int kOrder[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                     REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                     REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    demand(code[0] == 0xc4 && (code[1] & 0x1f) == 2, "an unknown instruction");
    const auto high = [&](int bit) { return code[1] >> bit & 1 ? 0 : 8; };
    prefix = code[2] & 3, is_wide = code[2] & 4, vvvv = ~code[2] >> 3 & 15, opcode = code[3];
    reg = high(7) + (code[4] >> 3 & 7), rm = high(5) + (code[4] & 7);
    const int mode = code[4] >> 6;
    if (mode == 3) return;
    int base = rm;
    if (rm % 8 == 4) {
      const int sib = code[length++], index = high(6) + (sib >> 3 & 7);
      base = high(5) + (sib & 7);
      if (index != 4) stride = registers[kOrder[index]] * (1 << (sib >> 6));
    }
    demand(mode == 1 || (mode == 0 && base % 8 != 5), "an unknown addressing mode");
    address = reinterpret_cast<uint8_t*>(registers[kOrder[base]]);
    if (mode == 1) address += int8_t(code[length++]);
  }
};

union Row {
  uint8_t u8[64];
  int8_t s8[64];
  int16_t s16[32];
  uint32_t u32[16];
};

uint32_t dot_bytes(const Row& a, int lane_of_a, const Row& b, int lane_of_b) {
  uint32_t sum = 0;
  for (int i = 0; i < 4; ++i) sum += a.u8[4 * lane_of_a + i] * b.s8[4 * lane_of_b + i];
  return sum;
}

// The signal's frame holds the registers' low halves from byte 160 on, and their high ones from
// 576.
void run_vnni(const Instruction& op, uint8_t* frame) {
  demand(op.prefix == 1 && op.is_wide && !op.address, "an unknown form of VNNI");
  uint8_t& in_use = frame[512];
  if (!(in_use & 2)) std::memset(frame + 160, 0, 256);
  if (!(in_use & 4)) std::memset(frame + 576, 0, 256);
  in_use |= 6;
  const auto read = [&](int number) {
    Row row;
    std::memcpy(row.u8, frame + 160 + 16 * number, 16);
    std::memcpy(row.u8 + 16, frame + 576 + 16 * number, 16);
    return row;
  };
  Row sums = read(op.reg);
  const Row a = read(op.vvvv), b = read(op.rm);
  for (int i = 0; i < 8; ++i) {
    sums.u32[i] += op.opcode == 0x50 ? dot_bytes(a, i, b, i)
                                     : uint32_t(a.s16[2 * i] * b.s16[2 * i]) +
                                           uint32_t(a.s16[2 * i + 1] * b.s16[2 * i + 1]);
  }
  std::memcpy(frame + 160 + 16 * op.reg, sums.u8, 16);
  std::memcpy(frame + 576 + 16 * op.reg, sums.u8 + 16, 16);
}

struct Tile {
  int height, bytes;
  Row rows[16];
};
thread_local Tile tiles[8];

void configure(const uint8_t* shapes) {
  demand(shapes[0] == 1 && std::count(shapes + 1, shapes + 16, 0) == 15, "a bad palette");
  for (int i = 0; i < 16; ++i) {
    const int bytes = shapes[16 + 2 * i] | shapes[17 + 2 * i] << 8, height = shapes[48 + i];
    demand(bytes <= 64 && height <= (i < 8 ? 16 : 0) && !bytes == !height, "a bad shape");
    if (i < 8) tiles[i] = {height, bytes, {}};
  }
}

Tile& tile(int number) {
  demand(number < 8 && tiles[number].height && tiles[number].bytes % 4 == 0,
         "a tile is not set up");
  return tiles[number];
}

void run_amx(const Instruction& op) {
  if (op.opcode == 0x49 && op.prefix == 0) {
    return op.address ? configure(op.address) : void(std::fill_n(tiles, 8, Tile{}));
  }
  Tile& own = tile(op.reg);
  if (op.opcode == 0x4b && op.prefix >= 2) {
    for (int row = 0; row < own.height; ++row) {
      uint8_t *memory = op.address + row * op.stride, *held = own.rows[row].u8;
      std::memcpy(op.prefix == 3 ? held : memory, op.prefix == 3 ? memory : held, own.bytes);
    }
    return;
  }
  demand(op.opcode == 0x5e && op.prefix == 1, "an unknown instruction");
  const Tile &a = tile(op.rm), &b = tile(op.vvvv);
  demand(&a != &own && &b != &own && &a != &b, "a tile is used twice");
  demand(a.height == own.height && b.bytes == own.bytes && a.bytes == 4 * b.height, "a misfit");
  for (int row = 0; row < own.height; ++row)
    for (int k = 0; k < b.height; ++k)
      for (int n = 0; n < own.bytes / 4; ++n)
        own.rows[row].u32[n] += dot_bytes(a.rows[row], k, b.rows[k], n);
}

void on_illegal_instruction(int, siginfo_t*, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const Instruction op(machine.gregs);
  const bool is_vnni = op.opcode == 0x50 || op.opcode == 0x52;
  is_vnni ? run_vnni(op, reinterpret_cast<uint8_t*>(machine.fpregs)) : run_amx(op);
  machine.gregs[REG_RIP] += op.length;
}

[[maybe_unused]] const int kInstalled = [] {
  struct sigaction action = {};
  action.sa_sigaction = on_illegal_instruction, action.sa_flags = SA_SIGINFO;
  return sigaction(SIGILL, &action, nullptr);
}();

}  // namespace

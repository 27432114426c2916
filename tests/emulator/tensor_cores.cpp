// The instructions that feed and drive tensor cores. The layouts are those of the PTX manual.

#include <stdint.h>
#include <string.h>

#include "include/runtime.h"

extern "C" uint3 threadIdx, blockDim;

namespace emulator {
namespace {

constexpr int BLOCK = 1024, MOST_COPIES = 256;

struct Copy {
  void* destination;
  const void* source;
  int group, bytes;
};

struct Copies {
  int started, finished, groups;
} copies[BLOCK];
Copy rings[BLOCK][MOST_COPIES];

// What each thread shows the rest of its warp.
struct Operands {
  float a[8], b[4];
  const unsigned short* row;
} shown[BLOCK];

int rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

void meet() {
  if (exchange(~0u, 1, 0).votes != ~0u) fail("a matrix instruction needs all 32 lanes");
}

void require_aligned(const void* address) {
  if (uintptr_t(address) % 16) fail("misaligned address 0x%zx", size_t(address));
}

float element(const unsigned* pairs, int i, bool is_bfloat16) {
  const unsigned short bits = pairs[i / 2] >> i % 2 * 16;
  return is_bfloat16 ? __builtin_bit_cast(float, unsigned(bits) << 16) : half_to_float(bits);
}

}  // namespace

void forget_copies(int threads) { memset(copies, 0, threads * sizeof *copies); }

// The destination is poison until the copy is waited for, so that a missing wait or barrier shows.
void cp_async_16(void* destination, const void* source, int bytes) {
  Copies& own = copies[rank()];
  require_aligned(destination);
  if (bytes) require_aligned(source);
  if (own.started - own.finished == MOST_COPIES) fail("over %d copies in flight", MOST_COPIES);
  rings[rank()][own.started++ % MOST_COPIES] = {destination, source, own.groups, bytes};
  memset(destination, 0xff, 16);
}

void cp_async_commit_group() { ++copies[rank()].groups; }

void cp_async_wait_group(int pending) {
  for (Copies& own = copies[rank()]; own.finished < own.started; ++own.finished) {
    const Copy& copy = rings[rank()][own.finished % MOST_COPIES];
    if (copy.group >= own.groups - pending) break;
    memset(copy.destination, 0, 16);
    if (copy.bytes) memcpy(copy.destination, copy.source, copy.bytes);
  }
}

void ldmatrix_x4(unsigned* pairs, const void* row, bool transposed) {
  Operands* warp = shown + rank() / 32 * 32;
  const int g = lane() / 4, t = lane() % 4 * 2;
  require_aligned(row);
  warp[lane()].row = static_cast<const unsigned short*>(row);
  meet();
  for (int matrix = 0; matrix < 4; ++matrix) {
    const Operands* rows = warp + 8 * matrix;
    pairs[matrix] = transposed ? rows[t].row[g] | unsigned(rows[t + 1].row[g]) << 16
                               : rows[g].row[t] | unsigned(rows[g].row[t + 1]) << 16;
  }
  meet();
}

void stmatrix_x4_trans(void* row, const unsigned* pairs) {
  Operands* warp = shown + rank() / 32 * 32;
  require_aligned(row);
  warp[lane()].row = static_cast<const unsigned short*>(row);
  meet();
  for (int i = 0; i < 8; ++i) {
    const unsigned short* target = warp[i / 2 * 8 + lane() % 4 * 2 + i % 2].row;
    const_cast<unsigned short*>(target)[lane() / 4] = pairs[i / 2] >> i % 2 * 16;
  }
  meet();
}

void mma_m16n8k16(float* c, const unsigned* a, const unsigned* b, bool is_bfloat16) {
  Operands* warp = shown + rank() / 32 * 32;
  for (int i = 0; i < 8; ++i) warp[lane()].a[i] = element(a, i, is_bfloat16);
  for (int i = 0; i < 4; ++i) warp[lane()].b[i] = element(b, i, is_bfloat16);
  meet();
  for (int i = 0; i < 4; ++i) {
    const int row = lane() / 4 + i / 2 * 8, column = lane() % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      c[i] += warp[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2] *
              warp[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
  }
  meet();
}

}  // namespace emulator

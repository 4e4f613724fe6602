// The products of two weight rows with a few tokens, computed by one warp at the speed of memory.
//
// Defined by the launcher: Element, HIDDEN, THREADS, TOKENS (a warp), and VECTOR (elements in 16 bytes; 1 if unaligned).
#pragma once
#include <device.cuh>

using Size = long long;  // every scalar argument is 64 bits wide, like a pointer

struct alignas(VECTOR * sizeof(Element)) Packet { Element at[VECTOR]; };

class RowPair {
 public:
  const int lane = threadIdx.x % 32;
  const Size pair = (Size(blockIdx.y) * blockDim.x + threadIdx.x) / 32;
  // Token groups vary fastest in the grid, so that groups which read the same weights run together.
  const Size first_row = Size(blockIdx.x) * TOKENS;
  const Size row = first_row + lane;  // the token whose results this lane receives, if it `has_token`

  __device__ bool has_token(Size rows) const { return lane < TOKENS && row < rows; }

  // `meanwhile` runs after the first step: the place to fetch what the epilogue will need.
  // UNROLL is the loads in flight for each row.
  template <int UNROLL, class Meanwhile>
  __device__ void multiply(const Element* x, Size x_stride, Size rows, const Element* first, const Element* second,
                           float& first_result, float& second_result, Meanwhile meanwhile) const {
    const Packet* inputs[TOKENS];
#pragma unroll
    for (int t = 0; t < TOKENS; ++t)
      inputs[t] = reinterpret_cast<const Packet*>(x + (first_row + t < rows ? first_row + t : rows - 1) * x_stride);

    float sums[TOKENS][2] = {};
    const auto step = [&](int start) {
      Packet a[UNROLL], b[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        // Past the end the last packet is read again: unconditional loads are all issued before the first is used.
        const int i = start + 32 * u + lane, clamped = in_row<UNROLL>(i) ? i : PACKETS - 1;
        a[u] = load_streaming(reinterpret_cast<const Packet*>(first) + clamped);
        b[u] = load_streaming(reinterpret_cast<const Packet*>(second) + clamped);
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const int i = start + 32 * u + lane;
        if (!in_row<UNROLL>(i)) continue;
#pragma unroll
        for (int t = 0; t < TOKENS; ++t) {
          const Packet input = inputs[t][i];
#pragma unroll
          for (int e = 0; e < VECTOR; ++e) {
            sums[t][0] = fmaf(widen(input.at[e]), widen(a[u].at[e]), sums[t][0]);
            sums[t][1] = fmaf(widen(input.at[e]), widen(b[u].at[e]), sums[t][1]);
          }
        }
      }
    };
    step(0);
    meanwhile();
#pragma unroll 1
    for (int start = 32 * UNROLL; start < PACKETS; start += 32 * UNROLL) step(start);
#pragma unroll
    for (int t = 0; t < TOKENS; ++t) {
      const float first_sum = warp_sum(sums[t][0]), second_sum = warp_sum(sums[t][1]);
      if (lane == t) first_result = first_sum, second_result = second_sum;
    }
  }

 private:
  static constexpr int PACKETS = HIDDEN / VECTOR;

  template <int UNROLL> __device__ static bool in_row(int i) { return PACKETS % (32 * UNROLL) == 0 || i < PACKETS; }
};

// A linear layer, or a gated pair of them, for a few tokens.
//
// Defined by the launcher, besides what row_pair.cuh needs: WIDTH (outputs a token) and ACTIVATION. With NONE a warp
// owns two neighbouring rows of `first`; otherwise it owns one row of each, and stores activation(first) * second.
// A null bias is absent.
#include "row_pair.cuh"

enum Activation { NONE, SILU, GELU_TANH };

__device__ inline float activate(float x) {
  if (ACTIVATION == SILU) return x / (1 + expf(-x));
  return 0.5f * x * (1 + tanhf(0.7978845608028654f * (x + 0.044715f * x * x * x)));
}

// Few warps are resident for a narrow layer, so each gets the registers to keep twice the loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS, 4) linear(
    const Element* x, const Element* first, const Element* second, Size x_stride, Size first_stride, Size second_stride,
    const Element* first_bias, const Element* second_bias, Element* out, Size rows) {
  constexpr bool GATED = ACTIVATION != NONE;
  const RowPair warp;
  const Size column = GATED ? warp.pair : 2 * warp.pair;
  if (column >= WIDTH) return;
  const Size other = GATED || column + 1 == WIDTH ? column : column + 1;

  float a = 0, b = 0, biases[2] = {};
  warp.multiply<4>(x, x_stride, rows, first + column * first_stride, second + other * second_stride, a, b, [&] {
    if (first_bias) biases[0] = widen(first_bias[column]);
    if (second_bias) biases[1] = widen(second_bias[other]);
  });
  if (!warp.has_token(rows)) return;

  a += biases[0], b += biases[1];
  out += warp.row * WIDTH;
  narrow(GATED ? activate(a) * b : a, out[column]);
  if (other != column) narrow(b, out[other]);
}

// Q, K and V projection, bias, steering offsets and RoPE for a few tokens. A warp owns one rotary pair of weight rows.
//
// Defined by the launcher, besides what row_pair.cuh needs: Offset, Angle, Slot, HALF, Q_PAIRS and KV_PAIRS.
// A null bias, offset, slots, cos or slot_mapping is absent.
// `addresses`, if any, replaces the three offsets, k_out and v_out. kernels/addresses.py names its entries.
#include "row_pair.cuh"

template <class T> __device__ T pick(int part, T q, T k, T v) { return part == 0 ? q : part == 1 ? k : v; }

// Caps the registers so that all the warps of an 8B model's projection are resident at once, with no second wave.
// Two loads a row then keep about 50 KB in flight on each processor; four would spill.
constexpr int RESIDENT_BLOCKS = TOKENS == 1 ? 8 : TOKENS == 2 ? 6 : 4;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) qkv_steer(
    const Element* x, const Element* q_weight, const Element* k_weight, const Element* v_weight,
    Size x_stride, Size q_stride, Size k_stride, Size v_stride,
    const Element* q_bias, const Element* k_bias, const Element* v_bias,
    const Offset* q_offset, const Offset* k_offset, const Offset* v_offset, Size slot_count,
    const Slot* slots, Size slot_batch_stride, Size slot_token_stride,
    const Angle* cos, const Angle* sin, Size angle_batch_stride, Size angle_token_stride,
    Element* q_out, Element* k_out, Element* v_out, const int* slot_mapping, const Size* addresses,
    Size rows, Size tokens) {
  const RowPair warp;
  if (warp.pair >= Q_PAIRS + 2 * KV_PAIRS) return;
  const int part = (warp.pair >= Q_PAIRS) + (warp.pair >= Q_PAIRS + KV_PAIRS);
  const int pair = int(warp.pair) - pick(part, 0, Q_PAIRS, Q_PAIRS + KV_PAIRS);
  const int width = 2 * pick(part, Q_PAIRS, KV_PAIRS, KV_PAIRS);
  const int column = pair / HALF * 2 * HALF + pair % HALF;

  const bool has_token = warp.has_token(rows);
  const unsigned batch = unsigned(warp.row) / unsigned(tokens), token = unsigned(warp.row) % unsigned(tokens);
  const Slot slot = has_token && slots ? slots[batch * slot_batch_stride + token * slot_token_stride] : 0;
  const Offset* table =
      addresses ? reinterpret_cast<const Offset*>(addresses[QKV_OFFSETS + part]) : pick(part, q_offset, k_offset, v_offset);

  float low = 0, high = 0, biases[2] = {}, offsets[2] = {}, c = 1, s = 0;
  Element* out = nullptr;
  const Size stride = pick(part, q_stride, k_stride, v_stride);
  const Element* weights = pick(part, q_weight, k_weight, v_weight) + column * stride;
  warp.multiply<2>(x, x_stride, rows, weights, weights + HALF * stride, low, high, [&] {
    if (!has_token) return;
    if (const Element* bias = pick(part, q_bias, k_bias, v_bias))
      biases[0] = widen(bias[column]), biases[1] = widen(bias[column + HALF]);
    if (table && slot >= 0 && slot < slot_count) {
      const Offset* offset = table + Size(slot) * width + column;
      offsets[0] = widen(offset[0]), offsets[1] = widen(offset[HALF]);
    }
    if (cos && part < 2) {
      const Size angle = batch * angle_batch_stride + token * angle_token_stride + pair % HALF;
      c = widen(cos[angle]), s = widen(sin[angle]);
    }
    const int cache = part == 1 ? KEY_CACHE : VALUE_CACHE;
    out = addresses && part > 0 ? reinterpret_cast<Element*>(addresses[cache]) : pick(part, q_out, k_out, v_out);
    out += (slot_mapping && part > 0 ? slot_mapping[warp.row] : warp.row) * width + column;
  });
  if (!has_token) return;

  low = low + biases[0] + offsets[0];
  high = high + biases[1] + offsets[1];
  narrow(fmaf(low, c, -(high * s)), out[0]);
  narrow(fmaf(high, c, low * s), out[HALF]);
}

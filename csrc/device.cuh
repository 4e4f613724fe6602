// Everything that is particular to the hardware. No CUDA header is included, so NVRTC alone compiles these sources.
#pragma once

struct BFloat16 { unsigned short bits; };
struct Float16 { unsigned short bits; };

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float widen(Float16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

__device__ inline void narrow(float x, float& y) { y = x; }
__device__ inline void narrow(float x, BFloat16& y) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }
__device__ inline void narrow(float x, Float16& y) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); }

// For data that is read once: it is the first to leave the cache, which keeps the activations there.
template <class Packet> __device__ inline Packet load_streaming(const Packet* address) {
  if constexpr (sizeof(Packet) == 16) {
    union { uint4 raw; Packet packet; } loaded;
    loaded.raw = __ldcs(reinterpret_cast<const uint4*>(address));
    return loaded.packet;
  } else {
    return *address;
  }
}

__device__ inline float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  return x;
}

// Prepended to every kernel. It includes no CUDA header, so NVRTC needs no include path.

constexpr unsigned FULL_WARP_MASK = 0xffffffffu;

struct Half {
    unsigned short bits;
};

#ifdef __CUDACC__
__device__ inline float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

__device__ inline float to_float(float value) { return value; }
__device__ inline float to_float(Half value) { return half_to_float(value.bits); }
__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + __expf(-x)); }

// All-reduce: returns to each lane the sum over its group of GROUP adjacent lanes.
template <int GROUP, class T>
__device__ inline T sum_lanes(T value) {
#pragma unroll
    for (int distance = GROUP / 2; distance; distance /= 2) value += __shfl_xor_sync(FULL_WARP_MASK, value, distance);
    return value;
}

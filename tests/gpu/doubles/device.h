// Lets g++ compile a kernel's text unchanged, to run on the fibers of fibers.h. It includes nothing,
// since headers would take most of each kernel's time to compile.
extern "C" float expf(float), log1pf(float), tanhf(float), rintf(float);
extern "C" float fminf(float, float), fmaxf(float, float), fmaf(float, float, float);

#define __global__
#define __device__
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __expf expf

struct Index { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
extern thread_local constinit Index threadIdx, blockIdx, blockDim, gridDim;
extern thread_local constinit uint4 dynamic_shared[];

void __syncthreads();
void __nanosleep(unsigned);
unsigned shuffle_xor(unsigned bits, int distance);

inline int min(int a, int b) { return a < b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
    return __builtin_bit_cast(T, shuffle_xor(__builtin_bit_cast(unsigned, value), distance));
}

int __dp4a(int a, int b, int sum);

// Kernels that use atomics run a block at a time here. Yielding lets other threads in between two of them.
inline float atomicAdd(float* slot, float value) {
    __nanosleep(0);
    const float old = *slot;
    *slot = old + value;
    return old;
}

// Calls `kernel` on the addresses in `values`, if there are any. Returns its parameter count.
template <class... Pointers>
int invoke_kernel(void (*kernel)(Pointers...), void** values) {
    struct Call {
        Call(void (*kernel)(Pointers...), Pointers... arguments) { kernel(arguments...); }
    };
    if (values) Call{kernel, static_cast<Pointers>(*values++)...};  // braces evaluate from left to right
    return sizeof...(Pointers);
}

#define ENTRY(kernel) \
    extern "C" int enter_##kernel(void** values) { return invoke_kernel(kernel, values); }

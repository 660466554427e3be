// Runs a kernel's grid, for driver.cpp. A block is an OS thread, and each CUDA thread is a fiber on it that runs until
// it must wait. So barriers, shuffles and waits between blocks work; speed and most races do not show.
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

struct Index { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
thread_local Index threadIdx, blockIdx, blockDim, gridDim;
thread_local uint4 dynamic_shared[1 << 14];

// Counts the bytes that kernels load from device memory. Under -fsanitize=thread, g++ calls a hook before each access.
namespace loads {
std::map<const char*, size_t> allocations;
std::atomic<long long> total_bytes;
thread_local long long block_bytes;
thread_local std::unordered_set<const void*> polled, loaded_by_warp;

// A GPU makes one load of an address that several lanes of a warp request, so it counts once in each turn of a warp.
inline void count_load(const void* address, size_t size) {
    const char* byte = static_cast<const char*>(address);
    auto allocation = allocations.upper_bound(byte);
    if (allocation == allocations.begin() || (--allocation, byte >= allocation->first + allocation->second)) return;
    if (loaded_by_warp.insert(address).second) block_bytes += size;
}

// The number of polls of one address depends on the scheduler, so it counts once per block.
inline void count_poll(const void* address, size_t size) {
    if (polled.insert(address).second) count_load(address, size);
}
}  // namespace loads

#define HOOKS(size)                                                                           \
    extern "C" void __tsan_read##size(void* address) { loads::count_load(address, size); }         \
    extern "C" void __tsan_volatile_read##size(void* address) { loads::count_poll(address, size); } \
    extern "C" void __tsan_write##size(void*) {}                                              \
    extern "C" void __tsan_volatile_write##size(void*) {}
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_read_range(void* address, size_t size) { loads::count_load(address, size); }
extern "C" void __tsan_write_range(void*, size_t) {}
extern "C" void __tsan_init() {}

namespace fibers {
constexpr size_t STACK_BYTES = 1 << 15;
constexpr unsigned char POISON_BYTE = 0xAB;

struct Launch { Index grid; unsigned threads, shared_bytes; bool cooperative; };
struct Barrier { unsigned arrived = 0, round = 0; };
struct Fiber {
    ucontext_t start;
    jmp_buf context;  // swapcontext would cost a system call at each switch
    bool started = false;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    Barrier* waits_on = nullptr;
    unsigned round = 0;
    bool done = false;
    unsigned shuffle_value = 0;
};
thread_local std::vector<Fiber> all;
thread_local jmp_buf scheduler;
thread_local Barrier block_barrier, warp_barriers[32];
thread_local const std::function<void()>* body;

[[gnu::noinline]] void yield() {
    if (!_setjmp(all[threadIdx.x].context)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (std::exchange(fiber.started, true)) _longjmp(fiber.context, 1);
    setcontext(&fiber.start);
}

inline void wait_at_barrier(Barrier& barrier, unsigned thread_count) {
    Fiber& self = all[threadIdx.x];
    self.waits_on = &barrier, self.round = barrier.round;
    if (++barrier.arrived == thread_count) barrier.arrived = 0, ++barrier.round;
    yield();
}

// Lets each thread of one warp run, until all are done, at the block's barrier or asleep. Returns how many ended.
// So a warp gets as far ahead of the others as the barriers allow, and a missing one gives wrong values.
inline unsigned run_warp(unsigned warp) {
    unsigned ended = 0;
    if (!loads::loaded_by_warp.empty()) loads::loaded_by_warp.clear();
    for (bool shuffling = true; std::exchange(shuffling, false);)
        for (unsigned i = 32 * warp; i < 32 * warp + 32; ++i) {
            Fiber& fiber = all[i];
            if (fiber.done || (fiber.waits_on && fiber.waits_on->round == fiber.round)) continue;
            fiber.waits_on = nullptr, threadIdx = {i, 0};
            resume(fiber);
            ended += fiber.done;
            shuffling |= fiber.waits_on == &warp_barriers[warp];
        }
    return ended;
}

// Sets `overran` if the block wrote past the shared memory that it was launched with.
inline void run_block(Index block, Launch launch, const std::function<void()>& kernel, std::atomic<bool>& overran) {
    blockIdx = block, gridDim = launch.grid, blockDim = {launch.threads, 1}, body = &kernel;
    std::memset(dynamic_shared, POISON_BYTE, sizeof dynamic_shared);
    all = std::vector<Fiber>(launch.threads);
    for (Fiber& fiber : all) {
        getcontext(&fiber.start);
        fiber.start.uc_stack = {fiber.stack.get(), 0, STACK_BYTES};
        makecontext(&fiber.start, [] { (*body)(), all[threadIdx.x].done = true, yield(); }, 0);
    }
    const unsigned warps = launch.threads / 32;
    for (unsigned remaining = launch.threads; remaining; sched_yield())
        for (unsigned warp = 0; warp < warps; ++warp) remaining -= run_warp(block.x % 2 ? warps - 1 - warp : warp);
    for (size_t i = launch.shared_bytes; i < sizeof dynamic_shared; ++i)
        if (reinterpret_cast<unsigned char*>(dynamic_shared)[i] != POISON_BYTE) overran = true;
    loads::total_bytes += loads::block_bytes;
}

// Only a cooperative launch has its blocks resident together. Returns whether none overran its shared memory.
inline bool run_grid(Launch launch, const std::function<void()>& kernel) {
    std::atomic<bool> overran = false;
    std::vector<std::jthread> resident;
    for (unsigned block = 0; block < launch.grid.x * launch.grid.y; ++block) {
        const Index block_index{block % launch.grid.x, block / launch.grid.x};
        resident.emplace_back([&, block_index] { run_block(block_index, launch, kernel, overran); });
        if (!launch.cooperative) resident.clear();
    }
    resident.clear();
    return !overran;
}
}  // namespace fibers

void __syncthreads() { fibers::wait_at_barrier(fibers::block_barrier, blockDim.x); }
void __nanosleep(unsigned) { fibers::yield(); }

unsigned shuffle_xor(unsigned bits, int distance) {
    fibers::Barrier& warp = fibers::warp_barriers[threadIdx.x / 32];
    fibers::all[threadIdx.x].shuffle_value = bits;
    fibers::wait_at_barrier(warp, 32);
    bits = fibers::all[threadIdx.x ^ distance].shuffle_value;
    fibers::wait_at_barrier(warp, 32);
    return bits;
}

int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

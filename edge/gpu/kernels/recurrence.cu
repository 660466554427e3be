// Every step of a bidirectional GRU (GATES = 3) or LSTM (GATES = 4) layer at batch 1, in one launch.
//
//   gates         Real   [STEPS, 2, GATES, HIDDEN]    the input projections
//   weights       Chunk  [2, CHUNKS, GATES, HIDDEN]   the recurrent weights, of BITS bits each; a row is CHUNKS chunks
//   bias, scales  float  [2, GATES, HIDDEN]           scales and state_scale only with integer weights
//   y             Real   [STEPS, 2, HIDDEN]           must start with every bit set
//
// Weight loads limit the speed, so the weights are loaded once and stay on chip. A block computes UNITS hidden units.
// LANES threads share a unit, each with DEPTH chunks of every gate's row: REGISTER_DEPTH in registers, SHARED_DEPTH in
// shared memory, and the remainder reloaded at each step. With gridDim.y = 1 the directions run sequentially, so that
// each uses all multiprocessors. recurrence.py selects these sizes.
//
// Blocks exchange the state through y. A reader polls each value until it differs from UNWRITTEN, which takes one
// memory round trip where a grid barrier takes three. No fence is needed: each value is its own ready flag, is written
// once, and is transferred by one volatile access, which PTX treats as a relaxed atomic.
//
// Polling cannot deadlock: a cooperative launch makes all blocks resident or fails, every block publishes a step's
// outputs before it polls that step's, and `publish_output` never writes UNWRITTEN.

constexpr int PER_CHUNK = 128 / BITS;
constexpr int UNITS_PER_ROUND = THREADS / LANES;
constexpr int ROUNDS = (UNITS + UNITS_PER_ROUND - 1) / UNITS_PER_ROUND;  // more than one only for a very wide layer
constexpr unsigned LOW_MASK = BITS == 4 ? 0x0f0f0f0f : 0xffff;  // the lower of each pair of packed weights
constexpr int POLL_UNROLL = 4;
constexpr int DEPTH_UNROLL = GATES == 3 && BITS > 4 ? 2 : 1;  // their loads overlap; more would spill registers

struct alignas(16) Chunk {
    unsigned words[4];
};

#if BITS <= 8
using Sum = int;
using Operand = signed char;
struct alignas(16) StateChunk {
    int words[PER_CHUNK / 4];  // four int8 values in each
};
#else
using Sum = float;
using Operand = float;
struct alignas(16) StateChunk {
    float values[PER_CHUNK];
};
#endif

// Add to `sum` the dot product of a chunk of weights with its part of the state.
//
// `low` is LOW_MASK, read from memory at each step. With a constant, the compiler could unpack the register
// weights before the first step, which would double their register count.
__device__ inline void accumulate_dot(Sum& sum, const Chunk weights, const StateChunk h, unsigned low) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const unsigned word = weights.words[i];
#if BITS == 4
        // Byte n packs value n (low nibble) and value 16 + n (high). A value in the high nibble is scaled by 16.
        sum = __dp4a(int((word & low) << 4), h.words[i], sum);
        sum = __dp4a(int(word & ~low), h.words[4 + i], sum);
#elif BITS == 8
        sum = __dp4a(int(word), h.words[i], sum);
#elif BITS == 16
        sum = fmaf(half_to_float(word & low), h.values[2 * i], sum);
        sum = fmaf(half_to_float((word & ~low) >> 16), h.values[2 * i + 1], sum);
#else
        sum = fmaf(__uint_as_float(word), h.values[i], sum);
#endif
    }
}

#if HALF
using Real = Half;
using RealBits = unsigned short;
__device__ inline RealBits to_bits(float value) { return float_to_half(value); }
__device__ inline float from_bits(RealBits bits) { return half_to_float(bits); }
#else
using Real = float;
using RealBits = unsigned;
__device__ inline RealBits to_bits(float value) { return __float_as_uint(value); }
__device__ inline float from_bits(RealBits bits) { return __uint_as_float(bits); }
#endif

constexpr RealBits UNWRITTEN = RealBits(~0u);

__device__ inline void publish_output(volatile RealBits* slot, float value) {
    const RealBits bits = to_bits(value);
    *slot = bits == UNWRITTEN ? UNWRITTEN >> 1 : bits;  // both are NaNs
}

// Poll all blocks' outputs `h` [HIDDEN] of one step, and store them in this block's `state`.
__device__ inline void gather_state(const volatile RealBits* h, Operand* state, float state_scale) {
#pragma unroll 1
    for (int first = threadIdx.x; first < HIDDEN; first += POLL_UNROLL * THREADS) {
        RealBits bits[POLL_UNROLL];
        while (true) {
            bool complete = true;
#pragma unroll
            for (int i = 0; i < POLL_UNROLL; ++i) {  // these loads overlap
                bits[i] = first + i * THREADS < HIDDEN ? h[first + i * THREADS] : 0;
                complete &= bits[i] != UNWRITTEN;
            }
            if (complete) break;
            __nanosleep(20);
        }
#pragma unroll
        for (int i = 0; i < POLL_UNROLL; ++i) {
            float value = from_bits(bits[i]);
            if (BITS <= 8) value = fminf(fmaxf(rintf(value / state_scale), -128.0f), 127.0f);
            if (first + i * THREADS < HIDDEN) state[first + i * THREADS] = value;
        }
    }
}

// `cell_state` is h for a GRU, and c for an LSTM. Returns the new h.
__device__ inline float update_cell(const float (&x)[GATES], const float (&recurrent)[GATES], float& cell_state) {
#if GATES == 3
    const float n = tanhf(x[2] + sigmoid(x[0] + recurrent[0]) * recurrent[2]);
    return cell_state = n + sigmoid(x[1] + recurrent[1]) * (cell_state - n);
#else
    cell_state = sigmoid(x[1] + recurrent[1]) * cell_state + sigmoid(x[0] + recurrent[0]) * tanhf(x[2] + recurrent[2]);
    return sigmoid(x[3] + recurrent[3]) * tanhf(cell_state);
#endif
}

struct Shared {
    StateChunk state[DEPTH * LANES];  // zeros past HIDDEN
    alignas(16) unsigned low_mask;
    // Chunk cache[SHARED_DEPTH][GATES][THREADS] follows. A thread reads only what it wrote there.
};

extern __shared__ uint4 dynamic_shared[];

extern "C" __global__ void __launch_bounds__(THREADS, 1)
recurrence(RealBits* y, const Real* __restrict__ gates, const Chunk* __restrict__ weights,
           const float* __restrict__ bias
#if BITS <= 8
           , const float* __restrict__ scales, const float* __restrict__ state_scale_input
#endif
) {
    Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared);
    Chunk* const cache = reinterpret_cast<Chunk*>(&shared + 1) + threadIdx.x;
    const auto get_cached = [&](int depth, int gate) -> Chunk& { return cache[(depth * GATES + gate) * THREADS]; };
    const int lane = threadIdx.x % LANES;
    const int first_unit = blockIdx.x * UNITS + threadIdx.x / LANES;
    const int end_unit = min(int(blockIdx.x + 1) * UNITS, HIDDEN);
#if BITS <= 8
    const float state_scale = *state_scale_input;
#else
    const float state_scale = 1.0f;
#endif
    if (threadIdx.x == 0) shared.low_mask = LOW_MASK;

#pragma unroll 1
    for (int direction = blockIdx.y; direction < 2; direction += gridDim.y) {
        // Excess threads repeat the last unit, since all must reach the shuffles and barriers. A chunk index past the
        // row's end is clamped, and that chunk is multiplied by zeros in the state.
        const auto load_chunk = [&](int unit, int depth, int gate) {
            const int chunk = CHUNKS % LANES ? min(depth * LANES + lane, CHUNKS - 1) : depth * LANES + lane;
            return weights[((direction * CHUNKS + chunk) * GATES + gate) * HIDDEN + min(unit, end_unit - 1)];
        };

#pragma unroll 4
        for (int depth = 0; depth < SHARED_DEPTH; ++depth)
#pragma unroll
            for (int gate = 0; gate < GATES; ++gate)
                get_cached(depth, gate) = load_chunk(first_unit, REGISTER_DEPTH + depth, gate);
        Chunk registers[REGISTER_DEPTH ? REGISTER_DEPTH : 1][GATES];
#pragma unroll
        for (int depth = 0; depth < REGISTER_DEPTH; ++depth)
#pragma unroll
            for (int gate = 0; gate < GATES; ++gate) registers[depth][gate] = load_chunk(first_unit, depth, gate);
        for (int i = threadIdx.x; i < DEPTH * LANES; i += THREADS) shared.state[i] = {};
        float cell_state[ROUNDS] = {};

#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) {
            const int row = (direction ? STEPS - 1 - step : step) * 2 + direction;
            __syncthreads();  // the state is complete
            const unsigned low = *static_cast<volatile unsigned*>(&shared.low_mask);

#pragma unroll
            for (int round = 0; round < ROUNDS; ++round) {
                const int unit = first_unit + round * UNITS_PER_ROUND;
                float x[GATES], recurrent[GATES], scale[GATES];
#pragma unroll
                for (int gate = 0; gate < GATES; ++gate) {  // prefetched, so that the product hides the latency
                    const int column = gate * HIDDEN + min(unit, end_unit - 1);
                    x[gate] = to_float(gates[row * GATES * HIDDEN + column]);
                    recurrent[gate] = bias[direction * GATES * HIDDEN + column];
#if BITS <= 8
                    scale[gate] = scales[direction * GATES * HIDDEN + column] * state_scale / (BITS == 4 ? 16 : 1);
#else
                    scale[gate] = 1.0f;
#endif
                }

                Sum sums[GATES] = {};
                const StateChunk* state = shared.state + lane;
                if (round == 0) {
#pragma unroll
                    for (int depth = 0; depth < REGISTER_DEPTH; ++depth)
#pragma unroll
                        for (int gate = 0; gate < GATES; ++gate)
                            accumulate_dot(sums[gate], registers[depth][gate], state[depth * LANES], low);
#pragma unroll(DEPTH_UNROLL)
                    for (int depth = 0; depth < SHARED_DEPTH; ++depth)
#pragma unroll
                        for (int gate = 0; gate < GATES; ++gate)
                            accumulate_dot(sums[gate], get_cached(depth, gate),
                                           state[(REGISTER_DEPTH + depth) * LANES], low);
                }
#pragma unroll(DEPTH_UNROLL)
                for (int depth = round == 0 ? REGISTER_DEPTH + SHARED_DEPTH : 0; depth < DEPTH; ++depth)
#pragma unroll
                    for (int gate = 0; gate < GATES; ++gate)
                        accumulate_dot(sums[gate], load_chunk(unit, depth, gate), state[depth * LANES], low);

#pragma unroll
                for (int gate = 0; gate < GATES; ++gate)
                    recurrent[gate] += sum_lanes<LANES>(sums[gate]) * scale[gate];
                const float h = update_cell(x, recurrent, cell_state[round]);
                if (lane == 0 && unit < end_unit) publish_output(y + row * HIDDEN + unit, h);
            }

            __syncthreads();  // all reads of the previous state are complete
            if (step + 1 < STEPS)
                gather_state(y + row * HIDDEN, reinterpret_cast<Operand*>(shared.state), state_scale);
        }
    }
}

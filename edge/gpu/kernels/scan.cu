// The selective scan, with softplus, skip and gate fused in. tvta/model/scan.py has the equations and shapes.
//
// Defined at compile time: STEPS, BATCH, INNER, STATE, and CHANNELS and LANES. A block processes CHANNELS
// channels of one sequence, and LANES threads share each channel's state.

constexpr int THREADS = CHANNELS * LANES;
constexpr int PER_LANE = (STATE + LANES - 1) / LANES;
constexpr int PADDED_STATE = PER_LANE * LANES;
constexpr int TILE = STATE > 64 ? 16 : 32;  // steps in shared memory at a time

__device__ inline float softplus(float x) { return x > 20.0f ? x : log1pf(__expf(x)); }

extern "C" __global__ void __launch_bounds__(THREADS)
scan(const float* __restrict__ u, const float* __restrict__ delta, const float* __restrict__ A,
     const float* __restrict__ B, const float* __restrict__ C, const float* __restrict__ D,
     const float* __restrict__ z, float* __restrict__ y) {
    __shared__ float steps[TILE][CHANNELS], drives[TILE][CHANNELS], readouts[TILE][CHANNELS];
    __shared__ float Bs[TILE][PADDED_STATE], Cs[TILE][PADDED_STATE];
    const int sequence = blockIdx.y, first_channel = blockIdx.x * CHANNELS;
    const int local_channel = threadIdx.x / LANES, first_state = threadIdx.x % LANES * PER_LANE;

    float h[PER_LANE] = {}, rates[PER_LANE];
#pragma unroll
    for (int n = 0; n < PER_LANE; ++n) {
        const bool in_bounds = first_channel + local_channel < INNER && first_state + n < STATE;
        rates[n] = in_bounds ? A[(first_state + n) * INNER + first_channel + local_channel] : 0.0f;
    }

    for (int start = 0; start < STEPS; start += TILE) {
        const int length = min(TILE, STEPS - start);

        // Terms that do not depend on the state are computed for the whole tile in parallel.
#pragma unroll 4
        for (int i = threadIdx.x; i < length * CHANNELS; i += THREADS) {
            const int t = i / CHANNELS, c = i % CHANNELS;
            const int index = ((start + t) * BATCH + sequence) * INNER + min(first_channel + c, INNER - 1);
            steps[t][c] = softplus(delta[index]);
            drives[t][c] = steps[t][c] * u[index];
        }
        for (int i = threadIdx.x; i < length * PADDED_STATE; i += THREADS) {
            const int t = i / PADDED_STATE, n = i % PADDED_STATE;
            const int index = ((start + t) * BATCH + sequence) * STATE + n;
            Bs[t][n] = n < STATE ? B[index] : 0.0f;
            Cs[t][n] = n < STATE ? C[index] : 0.0f;
        }
        __syncthreads();

#pragma unroll 4
        for (int t = 0; t < length; ++t) {
            float readout = 0.0f;
#pragma unroll
            for (int n = 0; n < PER_LANE; ++n) {
                const float decay = __expf(steps[t][local_channel] * rates[n]);
                h[n] = decay * h[n] + Bs[t][first_state + n] * drives[t][local_channel];
                readout += Cs[t][first_state + n] * h[n];
            }
            readout = sum_lanes<LANES>(readout);
            if (first_state == 0) readouts[t][local_channel] = readout;
        }
        __syncthreads();

#pragma unroll 4
        for (int i = threadIdx.x; i < length * CHANNELS; i += THREADS) {
            const int t = i / CHANNELS, c = i % CHANNELS, channel = first_channel + c;
            const int index = ((start + t) * BATCH + sequence) * INNER + channel;
            if (channel < INNER) y[index] = (readouts[t][c] + D[channel] * u[index]) * z[index] * sigmoid(z[index]);
        }
    }
}

// Voxelization of a word's events. The counts equal those of `voxelize` in tvta/voxels.py.
//
// Defined at compile time: FRAMES, BIN_US, MARGIN_PX, CROP_PX, CELL_PX, MAX_COUNT.

struct alignas(16) Event {
    int elapsed_us, x, y, on;
};

struct Request {
    const Event* events;
    long long count;
};

constexpr int SIDE = CROP_PX / CELL_PX;

// `voxels` is [FRAMES, 2, SIDE, SIDE], and must start as zeros.
extern "C" __global__ void voxelize(const Request* __restrict__ request, float* voxels) {
    const Request r = *request;
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < r.count; i += gridDim.x * blockDim.x) {
        const Event event = r.events[i];
        // Unsigned, so that a negative offset also fails the upper bound check.
        const unsigned frame = event.elapsed_us / BIN_US, column = event.x - MARGIN_PX, row = event.y - MARGIN_PX;
        if (frame >= FRAMES || column >= CROP_PX || row >= CROP_PX) continue;
        float* voxel = voxels + ((frame * 2 + event.on) * SIDE + row / CELL_PX) * SIDE + column / CELL_PX;
        // Only a voxel at MAX_COUNT or above is decremented, so it saturates at MAX_COUNT in any order.
        if (atomicAdd(voxel, 1.0f) >= MAX_COUNT) atomicAdd(voxel, -1.0f);
    }
}

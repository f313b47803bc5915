// y = silu(x / rms(x) * weight), and its gradients. One block takes one row.
// Constants: T, the dtype of the tensors, and THREADS, the size of a block.
#include "twin8.cuh"

// Every thread gets the sum.
__device__ float block_sum(float value) {
  __shared__ float of_wave[THREADS / twin8::kWave];
  value = twin8::wave_sum(value);
  if (threadIdx.x % twin8::kWave == 0) of_wave[threadIdx.x / twin8::kWave] = value;
  __syncthreads();
  float total = 0.0f;
  for (float each : of_wave) total += each;
  __syncthreads();  // before the next call writes again
  return total;
}

__device__ float inverse_rms(const T* row, int cols, float eps) {
  float squares = 0.0f;
  for (int i = threadIdx.x; i < cols; i += THREADS) squares += row[i] * row[i];
  return rsqrtf(block_sum(squares) / cols + eps);
}

__device__ float sigmoid(float z) { return 1.0f / (1.0f + expf(-z)); }

__device__ float silu_slope(float z) { return sigmoid(z) * (1.0f + z * (1.0f - sigmoid(z))); }

__global__ void __launch_bounds__(THREADS)
forward(const T* x, const T* weight, T* y, int cols, float eps) {
  const int64_t start = int64_t(blockIdx.x) * cols;
  const float scale = inverse_rms(x + start, cols, eps);
  for (int i = threadIdx.x; i < cols; i += THREADS) {
    const float z = x[start + i] * scale * weight[i];
    y[start + i] = z * sigmoid(z);
  }
}

// It computes the forward pass again, which costs less than storing it. dweight starts at zero.
__global__ void __launch_bounds__(THREADS)
backward(const T* dy, const T* x, const T* weight, T* dx, float* dweight, int cols, float eps) {
  const int64_t start = int64_t(blockIdx.x) * cols;
  const float scale = inverse_rms(x + start, cols, eps);
  float dot = 0.0f;
  for (int i = threadIdx.x; i < cols; i += THREADS) {
    const float normed = x[start + i] * scale, dz = dy[start + i] * silu_slope(normed * weight[i]);
    atomicAdd(&dweight[i], dz * normed);
    dot += dz * weight[i] * normed;
  }
  const float mean_dot = block_sum(dot) / cols;
  for (int i = threadIdx.x; i < cols; i += THREADS) {
    const float normed = x[start + i] * scale, dz = dy[start + i] * silu_slope(normed * weight[i]);
    dx[start + i] = scale * (dz * weight[i] - normed * mean_dot);
  }
}

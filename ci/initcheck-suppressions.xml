<?xml version="1.0" encoding="utf-8"?>
<!-- initcheck does not see TMA stores, so it objects when PyTorch adds a residual to cuBLAS's result.
     These records match any of PyTorch's vectorized elementwise kernels, and none of twin8's. -->
<ComputeSanitizerOutput>
  <record>
    <kind>Initcheck</kind>
    <what>
      <text>Uninitialized __global__ memory read of size 16 bytes</text>
      <size>16</size>
    </what>
    <where>
      <func>vectorized_elementwise_kernel</func>
    </where>
  </record>
  <record>
    <kind>Initcheck</kind>
    <what>
      <text>Uninitialized __global__ memory read of size 2 bytes</text>
      <size>2</size>
    </what>
    <where>
      <func>vectorized_elementwise_kernel</func>
    </where>
  </record>
</ComputeSanitizerOutput>

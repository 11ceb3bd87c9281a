// Sets result[slot] if the array in that slot holds a NaN or an Inf.
// Buffers cannot be indexed by a variable, so there is a line for each slot.

const uint start = thread_position_in_grid.x;
const uint stride = threads_per_grid.x;

mlxnan_flag(values0, counts[0], start, stride, &result[0]);
mlxnan_flag(values1, counts[1], start, stride, &result[1]);
mlxnan_flag(values2, counts[2], start, stride, &result[2]);
mlxnan_flag(values3, counts[3], start, stride, &result[3]);
mlxnan_flag(values4, counts[4], start, stride, &result[4]);
mlxnan_flag(values5, counts[5], start, stride, &result[5]);
mlxnan_flag(values6, counts[6], start, stride, &result[6]);
mlxnan_flag(values7, counts[7], start, stride, &result[7]);
mlxnan_flag(values8, counts[8], start, stride, &result[8]);
mlxnan_flag(values9, counts[9], start, stride, &result[9]);
mlxnan_flag(values10, counts[10], start, stride, &result[10]);
mlxnan_flag(values11, counts[11], start, stride, &result[11]);
mlxnan_flag(values12, counts[12], start, stride, &result[12]);
mlxnan_flag(values13, counts[13], start, stride, &result[13]);
mlxnan_flag(values14, counts[14], start, stride, &result[14]);
mlxnan_flag(values15, counts[15], start, stride, &result[15]);
mlxnan_flag(values16, counts[16], start, stride, &result[16]);
mlxnan_flag(values17, counts[17], start, stride, &result[17]);
mlxnan_flag(values18, counts[18], start, stride, &result[18]);
mlxnan_flag(values19, counts[19], start, stride, &result[19]);
mlxnan_flag(values20, counts[20], start, stride, &result[20]);
mlxnan_flag(values21, counts[21], start, stride, &result[21]);
mlxnan_flag(values22, counts[22], start, stride, &result[22]);
mlxnan_flag(values23, counts[23], start, stride, &result[23]);

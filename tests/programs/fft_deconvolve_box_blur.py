"""Undo a box blur by dividing spectra. The blur has no energy at the highest frequency."""

import mlx.core as mx

signal = mx.array([1.0, 3.0, 2.0, 5.0, 4.0, 1.0, 0.0, 2.0])
blur = mx.fft.rfft(mx.array([0.5, 0.5]), n=8)
blurred = mx.fft.irfft(mx.fft.rfft(signal) * blur)
spectrum = mx.fft.rfft(blurred) / blur  # ORIGIN
print(mx.fft.irfft(spectrum).tolist())

"""Rendering of registered image pairs: windowing, wavelet fusion and overlays."""

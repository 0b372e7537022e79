"""Rigid registration of a 3D liver ultrasound to a contrast-enhanced CT."""

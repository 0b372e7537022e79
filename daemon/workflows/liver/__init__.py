"""The liver workflow: 3D ultrasound to contrast CT."""

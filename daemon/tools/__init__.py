"""What runs outside a production node: batch runs, the demo, commissioning and training."""

"""Neural networks for any anatomy. Only `architectures`, `losses` and `training` import TensorFlow."""

import os

# TensorFlow and Keras read these variables on import, so they must be set before any module of this package runs.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["KERAS_BACKEND"] = "tensorflow"

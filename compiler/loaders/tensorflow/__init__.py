"""TensorFlow and Keras, frozen and then converted by our own operators and some of tf2onnx's."""

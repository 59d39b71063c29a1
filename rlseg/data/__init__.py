"""File discovery, label decoding, splitting, augmentation and tf.data. Independent of models."""

import sys

import keras
import numpy as np

import bcn_keras

[answer] = bcn_keras.predict_files(run_folder="finished", paths=[sys.argv[1]], top_k=2)
model = bcn_keras.load_model(run_folder="finished")
pixels = np.zeros((1, model.image_size, model.image_size, 3), "float32")
scores = keras.ops.softmax(model(pixels) / model.temperature)
assert scores.shape == (1, len(model.class_names))
print(answer.path, answer.label, answer.labels[1], answer.score > answer.scores[1], answer.error)

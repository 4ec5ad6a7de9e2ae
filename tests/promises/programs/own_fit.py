import keras
import keras_cv
import numpy as np

from bcn_keras.layers import (
    BCNRegularizer,
    GatedASPP,
    LowRankBilinear,
    RootNormalization,
    count_classes,
)

# Stand-ins for your photos.
labels = np.repeat([0, 1, 2], [20, 9, 3])
photos = np.random.uniform(0, 255, (len(labels), 64, 64, 3)).astype("float32")

backbone = keras_cv.models.ResNetBackbone(
    stackwise_filters=[32, 64],
    stackwise_blocks=[1, 1],
    stackwise_strides=[1, 2],
    include_rescaling=True,
)
images = keras.Input((64, 64, 3))
x = RootNormalization()(GatedASPP(filters=32)(backbone(images)))
logits = LowRankBilinear(num_classes=3, rank=8, reduced_dim=100)(x)
logits = BCNRegularizer(count_classes(labels), strength=1.0)(logits)

model = keras.Model(images, logits)
model.compile(
    keras.optimizers.SGD(0.01, momentum=0.9),
    keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=["accuracy"],
)
model.fit(photos, labels, batch_size=8, epochs=2)

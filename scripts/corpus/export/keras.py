"""Keras models with seeded weights, converted by tf2onnx."""

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx.convert
import tf2onnx.optimizer
from keras import layers

from scripts.corpus.export import OPSET
from scripts.corpus.inputs import Draw
from scripts.corpus.inputs.images import channels_last
from scripts.manifest import Model


def mobilenet_v3_large(model: Model, path: Path) -> None:
    _convert(lambda: keras.applications.MobileNetV3Large((224, 224, 3), weights=None), model, path)


def mobilenet_v3_small_nhwc(model: Model, path: Path) -> None:
    _keep_transposes()
    _convert(lambda: keras.applications.MobileNetV3Small((224, 224, 3), weights=None), model, path)


def convnet_nhwc(model: Model, path: Path) -> None:
    _keep_transposes()
    _convert(_convnet, model, path)


def _convnet() -> keras.Model:
    """A small classifier with the usual channels-last ops between its Convs: Add, pools, Concat."""

    def normalized(layer: keras.Layer, x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.ReLU()(layers.BatchNormalization()(layer(x)))

    image = keras.Input((None, None, 3))
    x = layers.ZeroPadding2D(1)(layers.Rescaling(1 / 127.5, -1)(image))
    x = normalized(layers.Conv2D(32, 3, strides=2), x)
    x = layers.MaxPooling2D()(x + normalized(layers.Conv2D(32, 3, padding="same"), x))
    depthwise = normalized(layers.DepthwiseConv2D(3, padding="same"), x)
    x = layers.Concatenate()([depthwise, layers.Conv2D(32, 1, activation="relu")(x)])
    x = normalized(layers.Conv2D(64, 3, padding="same"), layers.AveragePooling2D(2)(x))
    return keras.Model(image, layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling2D()(x)))


def _keep_transposes() -> None:
    # from_function has no argument that chooses the optimizers.
    del tf2onnx.optimizer._get_optimizers()["optimize_transpose"]


def _convert(make: Callable[[], keras.Model], model: Model, path: Path) -> None:
    keras.utils.set_random_seed(0)
    network = make()
    ((name, shape),) = model.shapes.items()

    # With its initial batch statistics, an untrained network's activations fade to nothing.
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    network(channels_last(Draw(model, {name: [16, *shape[1:]]}, heldout=False, seed=0))[name], training=True)

    signature = [tf.TensorSpec(network.input_shape, tf.float32, name=name)]
    function = tf.function(lambda image: {"probabilities": network(image, training=False)})
    tf2onnx.convert.from_function(function, signature, opset=OPSET, output_path=str(path))

"""What the digits examples share: the data, its batches and the progress bar.

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository), as bundled with scikit-learn.
"""

from typing import NamedTuple

import numpy as np
from progress_bar import ProgressBar

PIXELS, CLASSES = 64, 10


class Digits(NamedTuple):
    images: np.ndarray
    labels: np.ndarray


def load():
    """The images to train on, and a fifth that are held out."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, labels = (images / 16).astype(np.float32), labels.astype(np.int32)
    held_out, kept = np.split(np.random.default_rng(0).permutation(len(images)), [len(images) // 5])
    return Digits(images[kept], labels[kept]), Digits(images[held_out], labels[held_out])


def batches(data, replicas, share, epochs, rng):
    """For each step: `share` images and labels for each replica, and a way to show the loss."""
    # A stream has an axis for the replicas only if there are several.
    shape = (replicas, share) if replicas > 1 else (share,)
    steps = max(1, len(data.images) // (replicas * share))
    title = f"{replicas} replicas" if replicas > 1 else "1 replica"
    with ProgressBar(title, epochs * steps) as bar:
        for _ in range(epochs):
            for chosen in np.resize(rng.permutation(len(data.images)), (steps, *shape)):
                yield data.images[chosen], data.labels[chosen], bar.advance


def report_accuracy(predicted, test):
    accuracy = np.mean(predicted == test.labels)
    print(f"Accuracy on {len(predicted)} held-out images: {accuracy:.1%}")

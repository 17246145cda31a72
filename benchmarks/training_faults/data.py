"""Real text and images that come with Python and scikit-learn."""

from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_digits, load_sample_images


def paragraphs(topic: str) -> list[str]:
    """The prose of one topic of Python's reference manual."""
    texts = (" ".join(x.split()) for x in topics[topic].split("\n\n"))
    return [x for x in texts if len(x) > 40 and x.endswith(".")]


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    """1,797 rows of 64 pixels from 0 to 16, and their digits."""
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels, dtype=torch.float32), torch.tensor(labels)


def photo_crops(count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Random crops of two photographs, from 0 to 255, and which photograph each is from."""
    photos = [torch.tensor(x).permute(2, 0, 1)[:, ::3, ::3] for x in load_sample_images().images]
    labels = torch.arange(count) % 2
    tops, lefts = (torch.randint(x - size, (count,)) for x in photos[0].shape[1:])
    places = zip(labels, tops, lefts, strict=True)
    crops = [photos[i][:, top : top + size, left : left + size] for i, top, left in places]
    return torch.stack(crops).float(), labels

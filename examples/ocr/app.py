"""Reads the text of a page with two models. One finds where the text is, and the other reads it."""

import ray
from models import Region, load_detect_model, load_recognize_model, sample_page


@ray.remote(num_cpus=1)
def detect(image: bytes) -> list[Region]:
    model = load_detect_model()
    return model(image)


@ray.remote(num_cpus=1)
def recognize(regions: list[Region]) -> str:
    model = load_recognize_model()
    return model(regions)


@ray.remote(num_cpus=1)
def ocr(image: bytes) -> ray.ObjectRef:
    # This returns without waiting, which frees its CPU for the other two.
    regions = detect.remote(image)
    return recognize.remote(regions)


def warm_up() -> None:
    """Load both models before the first request comes."""
    ray.get(ray.get(ocr.remote(sample_page())))


if __name__ == "__main__":
    import sys
    from pathlib import Path

    from local_ray import start_ray

    if len(sys.argv) < 2:
        sys.exit("usage: python app.py IMAGE...")
    start_ray()
    for path in sys.argv[1:]:
        text = ray.get(ocr.remote(Path(path).read_bytes()))
        print(ray.get(text), end="\n\n")

"""The driver of a bare Ray cluster: one task, as in `examples/hello`."""

import sys

import ray


def hello(name: str) -> str:
    return f"Hello, {name}!"


if __name__ == "__main__":
    ray.init(sys.argv[1])
    print(ray.get(ray.remote(hello).remote("world")), flush=True)

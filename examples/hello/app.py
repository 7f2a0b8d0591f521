def hello(name):
    return f"Hello, {name or 'world'}!"


if __name__ == "__main__":
    print(hello("world"))

"""Turns a text into a vector with MiniLM. Texts with like meanings get vectors that lie close together."""

import numpy as np
from tokenizers import Tokenizer, Truncation

import astraray

MAX_TOKENS = 256  # the model was trained on no more
PASS_TOKENS = 512  # in one run of the model, padding included


class Embedder:
    def __init__(self) -> None:
        folder = astraray.model_path("encoder")
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
        tokenizer.padding, tokenizer.truncation = None, Truncation(MAX_TOKENS)
        self.tokenizer = tokenizer.compile()
        example = _inputs([self._tokens(" ".join(["A sentence of the usual length."] * 4))] * 8)
        shapes = (1, 1), (PASS_TOKENS // 2, MAX_TOKENS)
        self.model = astraray.infer.load(folder, example=example, ranges=dict.fromkeys(example, shapes))

    def __call__(self, texts: list[str]) -> list[list[float]]:
        """Each caller sends one text. AstraRay gathers them into a batch, and hands each its own vector."""
        rows = [self._tokens(text) for text in texts]
        vectors = {}
        # Texts of like length run together, so that little of the work is padding.
        waiting = sorted(range(len(rows)), key=lambda place: -len(rows[place]))
        while waiting:
            count = PASS_TOKENS // len(rows[waiting[0]])
            group, waiting = waiting[:count], waiting[count:]
            vectors.update(zip(group, self._embed([rows[place] for place in group]), strict=True))
        return [vectors[place].tolist() for place in range(len(rows))]

    def _tokens(self, text: object) -> list[int]:
        if isinstance(text, bytes):
            text = text.decode()
        if not isinstance(text, str):
            raise ValueError(f"send one text, as a JSON string or a UTF-8 file, not a {type(text).__name__}")
        return self.tokenizer.encode(text).ids

    def _embed(self, rows: list[list[int]]) -> np.ndarray:
        inputs = _inputs(rows)
        states = self.model.run(inputs)["last_hidden_state"]
        sums = (states * inputs["attention_mask"][:, :, None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def _inputs(rows: list[list[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}


if __name__ == "__main__":
    import sys

    if len(sys.argv) < 3:
        sys.exit("usage: python app.py QUERY TEXT...")
    query, *others = Embedder()(sys.argv[1:])
    for text, vector in zip(sys.argv[2:], others, strict=True):
        print(f"{np.dot(query, vector):.3f} {text}")

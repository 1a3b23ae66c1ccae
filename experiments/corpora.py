"""Write the studies' English corpora as JSON lines, from NLTK's data (https://www.nltk.org/data.html).

python -m experiments.corpora ~/nltk_data corpora/

`books.jsonl` holds 18 Project Gutenberg books (12 MB), and `news.jsonl` Reuters-21578 (9 MB). `english.jsonl` has both,
Pang and Lee's movie reviews and the English part of Europarl (32 MB).
Passages are shuffled, so that the held-out end is like the rest.
"""

import argparse
import json
import random
from collections.abc import Iterator
from pathlib import Path

BOOKS = ["gutenberg/*.txt"]
NEWS = ["reuters/t*/*"]
ENGLISH = [*BOOKS, *NEWS, "movie_reviews/*/*.txt", "europarl_raw/english/*.en"]
PASSAGE_CHARACTERS = 4000


def passages(path: Path) -> Iterator[str]:
    passage = ""
    for line in path.read_text(encoding="latin-1").splitlines(keepends=True):
        passage += line
        if len(passage) >= PASSAGE_CHARACTERS:
            yield passage
            passage = ""
    if passage.strip():
        yield passage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nltk_data", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for name, patterns in {"books": BOOKS, "news": NEWS, "english": ENGLISH}.items():
        files = [
            file for pattern in patterns for file in sorted(options.nltk_data.glob(f"corpora/{pattern}"))
        ]
        texts = [text for file in files for text in passages(file)]
        random.Random(0).shuffle(texts)
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
        (options.output / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()

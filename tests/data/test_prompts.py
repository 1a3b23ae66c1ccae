import gzip
import json

import pytest

from mdlm.data.records import read_prompts
from mdlm.errors import UserError

PROMPTS = ["ROMEO:", '  a, "b" = [c] ', "naïve \u2028 日本語"]
LINES = "\n".join(PROMPTS)
RECORDS = "\n".join(json.dumps({"id": 1, "prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS)


@pytest.mark.parametrize(
    ("name", "text"), [("p.txt", LINES), ("p.JSONL", RECORDS), ("p.json", json.dumps(PROMPTS))]
)
@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: (text + "\n\n \n").replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_prompts_read_the_same_however_they_were_saved(tmp_path, name, text, save):
    (tmp_path / name).write_bytes(save(text))
    assert read_prompts(str(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "holds no prompt"),
        ("p.txt", b"a\ncaf\xe9 b", "not valid UTF-8.*caf"),
        ("p.txt", b"PK\x03\x04\0\0", "binary"),
        ("p.csv", b"id,text\n1,a", 'line 2: the record has no "prompt"'),
        ("p.jsonl", b'{"prompt": "a"}\n{"text": "b"}', 'line 2: the record has no "prompt"'),
        ("p.txt", None, "cannot be read"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_prompts(str(tmp_path / name))

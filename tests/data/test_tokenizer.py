import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import pre_tokenizers

from mdlm.data import Files, Tokenizer, load_tokenizer
from mdlm.errors import UserError

pytestmark = pytest.mark.slow

TEXT = "Grüße,  世界 🎉\n\tnaïve <|endoftext|> café\x00"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def sentencepiece():
    """Built as Llama 2's is: a space goes before the text, and unknown characters fall back to bytes."""
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", "▁a", "▁b", "▁aé"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "é")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    return Tokenizer("pieces", backend, {"eos_token": "</s>"})


def test_bytes():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.stop_ids) == (257, 256, (256,))
    assert tokenizer.encode(TEXT) == list(TEXT.encode())
    assert tokenizer.decode(TEXT.encode()) == TEXT
    assert tokenizer.decode([104, 0xC3]) == "h\ufffd"
    assert tokenizer.byte_lengths.tolist() == [1] * 256 + [0]


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM])
def test_byte_level_tokenizers_keep_text_as_text_and_know_its_bytes(hub_tokenizer, name):
    tokenizer = hub_tokenizer(name)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert tokenizer.byte_lengths[ids].sum() == len(TEXT.encode())
    assert tokenizer.byte_lengths[tokenizer.eos_id] == 0


@pytest.mark.parametrize(
    ("pre_tokenizer", "added"),
    [
        (pre_tokenizers.ByteLevel(add_prefix_space=False), []),
        (pre_tokenizers.ByteLevel(add_prefix_space=True), []),
        (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), []),  # merges cross spaces
        (pre_tokenizers.ByteLevel(add_prefix_space=False), ["ab ba"]),
        (pre_tokenizers.ByteLevel(add_prefix_space=False), [tokenizers.AddedToken("ab", rstrip=True)]),
        (pre_tokenizers.Metaspace(), []),
        (pre_tokenizers.Metaspace(split=False), []),
        (pre_tokenizers.Whitespace(), []),
    ],
)
def test_a_long_text_gets_the_ids_of_one_call_to_the_library(pre_tokenizer, added):
    text = " ".join(random.Random(0).choices(["ab", "ba", "of", "the"], k=20_000))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(
        [text[:2000]], tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False)
    )
    backend.add_tokens(added)
    expected = backend.encode(text).ids
    assert Tokenizer("trained", backend, {}).encode(text) == expected


def test_sentencepiece_byte_lengths(sentencepiece):
    ids = sentencepiece.encode("aé 世 b")
    assert sentencepiece.byte_lengths[ids].tolist() == [4, 1, 1, 1, 1, 2]


def test_pieces_of_a_long_text_gain_no_spaces(sentencepiece, write, ids_of):
    text = "aé b ab " * 30_000
    corpus = Files(str(write("long.txt", text))).open_whole(sentencepiece)
    assert ids_of(corpus.validation) == [*sentencepiece.encode(text), 0]


@pytest.mark.parametrize(("name", "file"), [("bytes", "."), ("bytes", "tokenizer.json"), (SMOLLM, ".")])
def test_a_saved_tokenizer_is_the_same(hub_tokenizer, tmp_path, name, file):
    tokenizer = hub_tokenizer(name)
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path / file)
    assert (loaded.name, loaded.fingerprint) == (name, tokenizer.fingerprint)
    assert (loaded.encode(TEXT), loaded.stop_ids) == (tokenizer.encode(TEXT), tokenizer.stop_ids)


def test_megatrons_vocabulary_and_merges(shared_data):
    tokenizer = load_tokenizer(shared_data / "shards_megatron/gpt2-tiny-vocab.json")
    ids = [32, 2153, 4994, 802, 1732, 351, 281, 2939]
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (5000, 4999)
    assert tokenizer.encode(tokenizer.decode(ids)) == ids


def test_an_unnamed_end_token_is_the_one_marked_as_special(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "<|endoftext|>": 1, "</s>": 2}, []))
    backend.add_special_tokens(["</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).eos_id == 2


def test_stored_truncation_is_ignored(sentencepiece, tmp_path):
    sentencepiece.save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(load_tokenizer(tmp_path).encode("a b a b")) == 4


def test_the_end_of_a_turn_is_a_stop(sentencepiece, tmp_path):
    sentencepiece.save(tmp_path)
    template = (
        "{% for m in messages %}{% generation %}{{ m.content | trim }}{% endgeneration %}<end>{% endfor %}"
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["<end>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path).stop_ids == (0, backend.token_to_id("<end>"))


def test_a_template_cannot_reach_python(tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    config = {"chat_template": "{{ messages.__class__.__mro__ }}"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="unsafe"):
        load_tokenizer(tmp_path).chat_prompt([{"role": "user", "content": "Hi"}])


def test_what_is_no_tokenizer_is_refused(write, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        load_tokenizer(tmp_path / "typo")
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(UserError, match=r"tokenizer\.json cannot be read"):
        load_tokenizer(write("tokenizer.json", "{"))


def test_merges_are_read_as_editors_save_them_and_never_lost(write, tmp_path):
    write("vocab.json", json.dumps({"a": 0, "b": 1, "ab": 2, "abb": 3}))
    for merges in "#version: 0.2\na b\nab b\n", "#version: 0.2\ra b\rab b", "\ufeffa b\r\nab b\r\n":
        write("merges.txt", merges)
        assert load_tokenizer(tmp_path).encode("abbab") == [3, 2]
    for merges in "", "a b c":
        write("merges.txt", merges)
        with pytest.raises(UserError, match=r"cannot be read as a tokenizer.*[Mm]erges"):
            load_tokenizer(tmp_path)


def test_a_template_file_overrules_the_configs(write, tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    write("tokenizer_config.json", json.dumps({"chat_template": "old"}))
    write("chat_template.jinja", "\ufeffnew")
    assert load_tokenizer(tmp_path).chat_template == "new"


def test_a_template_for_tools_is_used_for_tools_and_survives_saving(write, tmp_path):
    load_tokenizer("bytes").save(tmp_path)
    turns = "{% for message in messages %}{{ message.content }}{% endfor %}"
    write("tokenizer_config.json", "{}")
    write("chat_template.jinja", turns)
    write("additional_chat_templates/tool_use.jinja", "{{ tools[0].function.description }} " + turns)
    load_tokenizer(tmp_path).save(tmp_path / "saved")
    tokenizer, messages = load_tokenizer(tmp_path / "saved"), [{"role": "user", "content": "Hi"}]
    assert tokenizer.chat_prompt(messages) == [*b"Hi"]
    assert tokenizer.chat_prompt(messages, tools=[{"function": {"description": "Tide"}}]) == [*b"Tide Hi"]


@pytest.mark.parametrize(
    ("repo", "files"),
    [
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
        ("google-t5/t5-small", ["spiece.model", "config.json"]),
        ("FacebookAI/roberta-base", ["vocab.json", "merges.txt", "config.json"]),
    ],
)
def test_a_document_has_the_ids_of_transformers_whatever_the_files(write, tmp_path, ids_of, repo, files):
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(repo)
        for file in files:
            write(f"tokenizer/{file}", Path(hf_hub_download(repo, file)).read_bytes())
    except OSError as error:
        pytest.skip(f"the Hub is not reachable: {error}")
    text = "Grüße, naïve world: 1234\nboats."
    corpus = Files(
        str(write("a.jsonl", [{"text": text}] * 2)), tokenizer=str(tmp_path / "tokenizer")
    ).open_whole()
    assert ids_of(corpus.validation) == theirs(text).input_ids * 2


def test_the_start_token_is_stored_and_weights_that_never_saw_one_get_none(
    sentencepiece, write, tmp_path, ids_of
):
    sentencepiece.save(tmp_path / "old")
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "old/tokenizer.json"))
    backend.add_special_tokens(["<s>"])
    start = backend.token_to_id("<s>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", start)]
    )
    write("old/tokenizer.json", backend.to_str())
    files = Files(str(write("a.txt", "a b")), tokenizer=str(write("theirs/tokenizer.json", backend.to_str())))
    corpus, plain = files.open_whole(), [*sentencepiece.encode("a b"), 0]
    assert ids_of(corpus.validation) == [start, *plain]
    corpus.tokenizer.save(tmp_path / "new")
    assert load_tokenizer(tmp_path / "new").start_ids == [start]
    assert ids_of(files.open_whole(inherited=load_tokenizer(tmp_path / "old")).validation) == plain


def test_plain_text_imports_transformers_only_to_read_a_tokenizer_for_the_first_time(
    write, sentencepiece, tmp_path
):
    sentencepiece.save(tmp_path / "theirs")
    load_tokenizer(write("theirs/tokenizer_config.json", "{}").parent)
    code = f"""import sys, mdlm.data as data
for name in sys.argv[1:]:
    data.Files({str(write("a.jsonl", [{"text": "a b ab " * 9}]))!r}, tokenizer=name).open().tokenizer.stop_ids
print(*sys.modules)"""
    modules = subprocess.check_output(
        [sys.executable, "-c", code, "bytes", "bpe", tmp_path / "theirs"], text=True
    ).split()
    assert "tokenizers" in modules
    assert not {"transformers", "datasets", "pyarrow", "torch"} & set(modules)

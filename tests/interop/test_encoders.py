"""Masked language models as denoisers, against transformers' own classes."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import mdlm
from mdlm.diffusion import WholeRow
from mdlm.errors import UserError
from mdlm.export import export
from mdlm.rows import Rows
from mdlm.sampling import Confidence, Sampler
from tests.checkpoint.runs import spec_of, train
from tests.interop.pretrained import assert_same, edit_config, saved_encoder, transformers
from tests.toys import assert_close, scorer_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_typed_shape")]

MASK = 4
MODERN = {"local_attention": 4, "global_attn_every_n_layers": 2, "cls_token_id": 2, "sep_token_id": 3}


def without_mask(logits, mask_id=MASK):
    return logits.index_fill(-1, torch.tensor(mask_id), -torch.inf)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, saved_encoder(folder)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"tie_word_embeddings": False}),
        ("xlm-roberta", {}),
        ("modernbert", MODERN),
        ("albert", {"embedding_size": 8}),
    ],
)
def test_the_loss_and_its_gradients_are_those_of_transformers(tmp_path, family, settings):
    theirs = saved_encoder(tmp_path, family, **settings)
    lm = mdlm.load(tmp_path)
    tokens = 5 + np.arange(24).reshape(2, 12) * 7 % 50
    is_real = np.arange(12) < [[12], [7]]
    masked = is_real & (tokens % 2 == 0)
    batch = WholeRow().batch(
        Rows(tokens, is_real, (~is_real).astype(int)), masked, np.ones(tokens.shape), MASK
    )
    loss, _ = scorer_of(lm.model)(batch)
    loss.backward()

    expected = 0
    for row, real, hidden in zip(tokens, is_real, masked, strict=True):
        ids = torch.tensor([[2, *np.where(hidden, MASK, row)[real], 3]])
        logits = without_mask(theirs(ids).logits)
        assert_same(lm.logits(ids), logits)
        expected -= logits[0, 1:-1].log_softmax(-1)[hidden[real], row[hidden]].sum()
    expected.backward()
    assert_same(loss, expected)
    for name, weight in lm.model.network.named_parameters():
        if (gradient := theirs.get_parameter(name).grad) is not None and gradient.norm() > 1e-4:
            assert_close(weight.grad, gradient, 1e-4, name)


def test_real_weights_give_the_logits_of_transformers():
    name = "distilbert/distilroberta-base"
    try:
        snapshot_download(name, allow_patterns="config.json")
    except OSError:
        pytest.skip("the Hub cannot be reached")
    lm = mdlm.load(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "Paris is the <mask> of France.", return_tensors="pt"
    )
    expected = transformers.AutoModelForMaskedLM.from_pretrained(name)(**ids).logits
    assert_same(lm.logits(ids.input_ids), without_mask(expected, lm.mask_id))
    assert lm.context == 510
    canvas = lm.canvas(lm.encode_gaps("Paris is the _ of France.", "_"), 0)
    Sampler(temperature=0).fill(lm.network, [canvas])
    assert lm.decode(canvas.tokens) == "Paris is the capital of France."


def test_a_fine_tuned_encoder_is_exported_as_transformers_own_class(bert, tmp_path, without_mdlm):
    train(tmp_path / "run", f"init_from={bert[0]}", "trainer.steps=2", "trainer.prompts=[to]")
    export(str(tmp_path / "run"), str(release := tmp_path / "release"), "float32")
    lm = mdlm.load(tmp_path / "run")
    ids = torch.tensor([[2, 9, MASK, 11, 3]])
    native = transformers.BertForMaskedLM.from_pretrained(release)
    assert_same(without_mask(native(ids).logits), lm.logits(ids))
    assert not torch.allclose(native(ids).logits, bert[1](ids).logits, atol=1e-3)
    again = mdlm.load(release)
    assert torch.equal(again.logits(ids), lm.logits(ids))
    assert (again.trained_length, again.context) == (lm.trained_length, lm.context) == (16, 62)

    snippet = (release / "README.md").read_text().split("```python")[2].partition("```")[0]
    without_mdlm(exec, snippet.replace("FOLDER_OR_REPO", str(release)), names := {})
    model, tokenizer = names["model"], names["tokenizer"]
    prompt = tokenizer("to be", return_tensors="pt")
    canvas = lm.canvas(lm.encode("to be"), 6)
    Sampler(order=Confidence(), temperature=0, stop_at_eos=False).fill(lm.network, [canvas])
    generated = model.generate(**prompt, max_new_tokens=6, do_sample=False, eos_token_id=[])
    assert generated[0].tolist() == prompt.input_ids[0].tolist() + canvas.tokens[-6:].tolist()
    assert transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)("a [MASK]")


def test_chat_is_not_packed_and_what_an_encoder_cannot_do_is_refused(bert, tmp_path):
    (tmp_path / "chat.json").write_text(
        json.dumps([{"instruction": f"a {'b' * n}", "output": "c"} for n in range(20)])
    )
    keys = [f"init_from={bert[0]}", "recipe=sft", f"data.path={tmp_path / 'chat.json'}", "trainer.seq_len=60"]
    assert spec_of(*keys).config["data"]["pack_conversations"] is False
    for key, message in [
        ("data.pack_conversations=true", "Drop data.pack_conversations"),
        ("objective=block", "needs objective=mdlm"),
        ("hardware.mesh.context=2 hardware.processes=2", "cannot cut"),
        ("data.tokenizer=bytes", "was trained with the tokenizer"),
    ]:
        with pytest.raises(UserError, match=message):
            spec_of(*keys, *key.split())
    with pytest.raises(UserError, match="takes 62 beside"):
        spec_of(*keys[:-1], "trainer.seq_len=63")


def test_bad_files_are_refused_and_never_choose_code(bert, tmp_path):
    weights = load_file(bert[0] / "model.safetensors")
    headless = {name: tensor for name, tensor in weights.items() if not name.startswith("cls.")}
    infinite = weights | {"cls.predictions.bias": weights["cls.predictions.bias"] / 0}
    for number, (spoil, message) in enumerate(
        [
            (lambda copy: save_file(headless, copy / "model.safetensors"), "missing: cls.predictions"),
            (lambda copy: save_file(infinite, copy / "model.safetensors"), "not finite"),
            (lambda copy: (copy / "model.safetensors").rename(copy / "pytorch_model.bin"), "Pickled"),
            (lambda copy: (copy / "tokenizer.json").unlink(), "needs a tokenizer"),
            (lambda copy: edit_config(copy, num_hidden_layers=1), "unexpected: bert.encoder.layer.1"),
            (lambda copy: edit_config(copy, intermediate_size=8), "of another shape"),
            (lambda copy: edit_config(copy, is_decoder=True), "it sets is_decoder"),
            (lambda copy: saved_encoder(copy, "fnet"), "model_type=fnet, which cannot be a denoiser"),
        ]
    ):
        spoil(copy := shutil.copytree(bert[0], tmp_path / str(number)))
        with pytest.raises(UserError, match=message):
            mdlm.load(copy)
    copy = shutil.copytree(bert[0], tmp_path / "kernel")
    edit_config(copy, attn_implementation="someone/kernel", _attn_implementation_internal="someone/kernel")
    assert mdlm.load(copy).model.network.config._attn_implementation == "sdpa"

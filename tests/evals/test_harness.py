import itertools
import json
import math
from types import SimpleNamespace

import pytest
import torch

from mdlm.diffusion import NextToken
from mdlm.errors import UserError
from mdlm.evals import harness_command
from mdlm.evals.choices import is_greedy, windows
from mdlm.sampling import Confidence, Even, Sampler
from tests.sampling.toys import FACTORIZATIONS, network_of, opinionated, save, tokens, word_tokenizer

pytestmark = pytest.mark.slow


def harness_model(checkpoint, **arguments):
    from mdlm.harness import HarnessModel  # the harness takes seconds to import

    return HarnessModel(checkpoint, **arguments)


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def chain_rule(lm, question, answer):
    ids = torch.tensor([list((question + answer).encode())])
    return lm.logits(ids).log_softmax(-1).gather(2, ids[..., None])[0, len(question) :].sum().item()


def test_an_answer_scores_its_bound_given_the_clean_question(tmp_path):
    model = harness_model(save(tmp_path / "model"), draws=600)
    ids, exact = torch.tensor(list(b"Why? No")), 0.0
    for order in itertools.permutations([4, 5, 6]):
        for step, position in enumerate(order):
            noisy = ids.index_fill(0, torch.tensor(order[step:]), model.lm.mask_id)
            exact += model.lm.logits(noisy[None])[0, position].log_softmax(-1)[ids[position]].item() / 6
    assert model.loglikelihood(requests(("Why? ", "No")))[0][0] == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_a_requests_score_does_not_depend_on_the_others(tmp_path, factorization):
    model = harness_model(save(tmp_path / "model", factorization), draws=3)
    asked = requests(
        ("a", " b"), ("", "cde"), ("long " * 9, "answer " * 9), ("Why", " not at all"), ("a", "")
    )
    alone = [model.loglikelihood([request])[0][0] for request in asked]
    assert [score for score, _ in model.loglikelihood(asked)] == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(("asked", "answered"), [(0, 8), (0, 21), (3, 5), (20, 2), (3, 8), (9, 19)])
def test_long_requests_are_cut_into_rows_that_score_each_answer_token_once(asked, answered):
    question, answer = list(range(asked)), list(range(asked, asked + answered))
    rows = list(windows(question, answer, context=8))
    assert [token for _, part in rows for token in part] == answer
    assert all(before + part == list(range(max(0, part[-1] - 7), part[-1] + 1)) for before, part in rows)
    assert rows[0][0] or not question


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_only_what_greedy_decoding_gives_counts_as_greedy(factorization):
    network, question = network_of(opinionated(), factorization), [1, 2, 3]
    greedy = Sampler(Even(), Confidence(), block_size=None, temperature=0)
    answer = tokens(greedy, network, [question + [None] * 7])[0][3:]
    pairs = [(question, answer), (question, [*answer[:-1], (answer[-1] + 1) % 11])]
    assert is_greedy(network, pairs).tolist() == [True, False]


def test_generation_is_greedy_unless_asked_and_ends_before_a_stop_string(tmp_path):
    model = harness_model(
        save(tmp_path / "model", NextToken()), trust_remote_code=True, **{"sampler.stop_at_eos": False}
    )
    text = model.lm.generate("Hi", 20, sampler=Sampler(temperature=0, stop_at_eos=False))
    options = [{}, {"until": ["never", text[6:9]]}, {"do_sample": True}]
    whole, cut, sampled = model.generate_until(
        requests(*(("Hi", {"max_gen_toks": 20, **o}) for o in options))
    )
    assert (whole, cut) == (text, text[: text.index(text[6:9])])
    assert sampled != text
    assert model.generate_until(requests(("Hi", {"max_new_tokens": 20}))) == [text]


def test_a_token_that_spans_the_question_and_a_choice_gives_that_choice_no_free_pass(tmp_path):
    tokenizer = word_tokenizer("a light", "a lighthouse")
    model = harness_model(save(tmp_path / "model", NextToken(), tokenizer=tokenizer))
    ids = torch.tensor([[0, *tokenizer.encode("a light"), *tokenizer.encode("house")]])
    expected = model.lm.logits(ids).log_softmax(-1).gather(2, ids[..., None])[0, 3:].sum().item()
    assert model.loglikelihood(requests(("a light", "house")))[0][0] == pytest.approx(expected)


def test_a_long_prompt_gives_way_to_the_generated_tokens_and_is_reported(tmp_path, caplog):
    model = harness_model(save(tmp_path / "model", NextToken()), **{"sampler.stop_at_eos": False})
    prompt, options = "the quick brown fox jumps over a dog", {"max_gen_toks": 8}
    kept = model.generate_until(requests((prompt[-24:], options)))
    assert not caplog.text
    assert model.generate_until(requests((prompt, options))) == kept
    model.loglikelihood(requests((prompt, " no"), ("a", " b")))
    assert caplog.text.count("1 prompts lose their start") == 2


def test_a_chat_request_has_the_tokens_of_training_and_the_answer_of_sampling(tmp_path):
    template = "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    tokenizer = word_tokenizer(
        "user assistant", template=template + "{{ 'assistant:' if add_generation_prompt }}"
    )
    model = harness_model(save(tmp_path / "model", NextToken(), tokenizer=tokenizer))
    messages = [{"role": "user", "content": "Hi</s>"}]
    ((ids, scored),) = tokenizer.encode_chats(
        list(tokenizer.template.examples({"prompt": messages, "output": "Yes"}))
    )
    ids = torch.tensor([ids.tolist()])
    expected = model.lm.logits(ids).log_softmax(-1).gather(2, ids[..., None])[0, scored][:-1].sum().item()
    prompt = model.apply_chat_template(messages)
    assert model.loglikelihood(requests((prompt, "Yes")))[0][0] == pytest.approx(expected)
    answer = model.lm.chat(messages, 5, sampler=Sampler(temperature=0))
    assert model.generate_until(requests((prompt, {"max_gen_toks": 5}))) == [answer]
    begun = [*messages, {"role": "assistant", "content": "So"}]
    assert model.apply_chat_template(begun, add_generation_prompt=False) == f"{prompt}So"


def test_the_harness_itself_runs_every_kind_of_task(tmp_path, monkeypatch):
    import lm_eval.tasks

    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it would call home
    folder = save(tmp_path / "model", NextToken())
    lm = harness_model(folder).lm
    best = max(range(3), key=lambda index: chain_rule(lm, "Pick:", " " + "xyz"[index]))
    said = lm.generate("Pick:", 4, sampler=Sampler(temperature=0))
    labels = [best, best, best, (best + 1) % 3]
    docs = [{"text": "Pick:", "choices": list("xyz"), "label": label, "said": said} for label in labels]
    (tmp_path / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    source = {"data_files": {"test": str(tmp_path / "docs.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "text"}
    generation = {"generation_kwargs": {"max_gen_toks": 4, "until": ["never"]}}
    tasks = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "label"},
        "loglikelihood": {"doc_to_target": " word"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "said", **generation},
    }
    results = lm_eval.simple_evaluate(
        model="mdlm",
        model_args=f"checkpoint={folder},sampler=threshold,sampler/cache=dual",
        tasks=[{"task": kind, "output_type": kind, **common, **own} for kind, own in tasks.items()],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    scores = results["results"]
    assert scores["multiple_choice"]["acc,none"] == 0.75
    assert math.log(scores["loglikelihood"]["perplexity,none"]) == pytest.approx(
        -chain_rule(lm, "Pick:", " word")
    )
    nats = scores["loglikelihood_rolling"]["bits_per_byte,none"] * 5 * math.log(2)
    assert nats == pytest.approx(-chain_rule(lm, "", "Pick:"))
    assert scores["generate_until"]["exact_match,none"] == 1
    assert "DualCache" in results["config"]["mdlm"]["sampler"]

    results = lm_eval.simple_evaluate(
        model="mdlm",
        model_args=f"checkpoint={folder}",
        tasks=[{"task": "chat", "output_type": "loglikelihood", "doc_to_target": "a", **common}],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        bootstrap_iters=0,
        apply_chat_template=True,
    )
    nats = math.log(results["results"]["chat"]["perplexity,none"])
    assert nats == pytest.approx(-chain_rule(lm, "User:\nPick:\n\nAssistant:\n", "a"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"drawz": 3}, "Unknown key drawz"),
        ({"draws": "many"}, "draws=many"),
        ({"batch_size": "0"}, "batch_size=0"),
    ],
)
def test_a_wrong_argument_is_refused(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        harness_model(tmp_path, **arguments)


def test_the_harnesss_own_complaint_becomes_one_message(monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["harness", *harness_command.check_flags(["-a", "draws=2", "-t", "a", "--log_samples"])]
    )
    with pytest.raises(UserError, match="Specify --output_path"):
        harness_command.evaluate()

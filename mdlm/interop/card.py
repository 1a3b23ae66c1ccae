"""A release's README.md. Text from a config appears only inside a code block."""

import re
from typing import Any

import yaml

from mdlm import __version__
from mdlm.checkpoint.model import ModelConfig
from mdlm.interop.history import WITHHELD, History, public

_HERE = "With mdlm, installed from its repository (the name on PyPI is another project):\n"
_WRITING = """\
```python
import mdlm

lm = mdlm.load("FOLDER_OR_REPO"{trust})
print(lm.generate(length={length}, seed=0))
```
"""
_DRAWING = """\
```bash
mdlm sample checkpoint=FOLDER_OR_REPO{trust} count=4 output=samples.png
```
"""
_CHATTING = """\
It was trained on conversations. `chat=true` puts a prompt through its chat template:

```bash
mdlm sample checkpoint=FOLDER_OR_REPO{trust} chat=true interactive=true
```
"""
_IN_TRANSFORMERS = """\
With transformers alone. `logits[:, i]` predicts token i, and `config.mask_id` stands for an unknown token:

```python
{imports}

model = AutoModel.from_pretrained("FOLDER_OR_REPO", trust_remote_code=True)
{ids}
ids[0, -1] = model.config.mask_id
print(model(ids).logits[0, -1].topk(5).indices)
```
"""
_WITH_TOKENIZER = {
    "imports": "from transformers import AutoModel, AutoTokenizer",
    "ids": 'tokenizer = AutoTokenizer.from_pretrained("FOLDER_OR_REPO", trust_remote_code=True)\n'
    'ids = tokenizer("Once upon a time", add_special_tokens=False, return_tensors="pt").input_ids',
}
_WITHOUT_TOKENIZER = {
    "imports": "import torch\nfrom transformers import AutoModel",
    "ids": "ids = torch.tensor([[0, 1, 0]])",
}


def model_card(config: ModelConfig, history: History, parameters: int, dtype: str, portable: bool) -> str:
    is_causal = str(config.factorization.get("_target_")).endswith(".NextToken")
    is_causal |= config.factorization.get("block_size") == 1
    kind = "autoregressive" if is_causal else "masked diffusion"
    header: dict[str, Any] = {"library_name": "transformers"} if portable else {}
    header["tags"] = ["mdlm", kind.replace(" ", "-")]
    if "/" in (base := str(history.recipe.get("init_from"))):
        header["base_model"] = base
    facts = {
        "Parameters": f"{parameters:,}, in {dtype}",
        "Vocabulary": f"{config.vocab_size:,} tokens; the mask is id {config.mask_id}",
        "Context": f"{config.context:,} tokens",
        "Steps": f"{config.step:,}" + (f" of {history.planned_steps:,}" if history.planned_steps else ""),
        "Tokens in those steps": "not recorded" if history.tokens is None else f"{history.tokens:,}",
        "Validation bound": _bound(history),
    }
    recipe = public({"model": config.model, "factorization": config.factorization}) | history.recipe
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {kind.capitalize()} model\n",
        f"**{unfinished(config.step, history.planned_steps)}**\n" if history.planned_steps else "",
        "| | |\n|---|---|\n" + "".join(f"| {name} | {value} |\n" for name, value in facts.items()),
        "The bound is the negative ELBO on the run's own held-out data, measured during training.\n"
        * (history.nelbo is not None),
        "## Use\n",
        _HERE,
        _DRAWING.format(trust=" trust_code=true" * config.needs_trust)
        if config.image
        else _WRITING.format(trust=", trust_code=True" * config.needs_trust, length=min(config.context, 128)),
        _CHATTING.format(trust=" trust_code=true" * config.needs_trust) * history.chat,
        _IN_TRANSFORMERS.format(**_WITH_TOKENIZER if config.has_tokenizer else _WITHOUT_TOKENIZER)
        if portable
        else "This architecture comes without code for transformers.\n",
        "## Recipe\n",
        _fenced(yaml.safe_dump(recipe, sort_keys=False)),
        f"`{WITHHELD}` stands for a local path or for free text. " * (WITHHELD in str(recipe))
        + f"Written by mdlm {__version__}.\n",
    ]
    return "\n".join(filter(None, sections))


def unfinished(step: int, planned_steps: int) -> str:
    return f"This model is unfinished: its weights are from step {step:,} of {planned_steps:,}."


def _bound(history: History) -> str:
    if history.nelbo is None:
        return "not measured at this step"
    error = "" if history.nelbo_stderr is None else f" ± {history.nelbo_stderr:.3f}"
    in_bytes = "" if history.bits_per_byte is None else f", {history.bits_per_byte:.3f} bits a byte"
    return f"{history.nelbo:.3f}{error} nats a token{in_bytes}"


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}\n"

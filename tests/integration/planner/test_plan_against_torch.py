"""The planner's counts, against the models that transformers and the lm recipe build."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from support import REPOSITORY

from orchestrator import plan
from orchestrator.planner.catalog import find_model
from orchestrator.project.discovery import find_project
from orchestrator.recipes.lm.solver import LMSolver

SIZES = {"num_hidden_layers": 3, "hidden_size": 96, "num_attention_heads": 6, "vocab_size": 301}
WIDE = SIZES | {"intermediate_size": 136}
GROUPED = WIDE | {"num_key_value_heads": 2}
ROUTED = GROUPED | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
T5 = {"num_layers": 3, "d_model": 96, "num_heads": 4, "d_kv": 16, "d_ff": 136, "vocab_size": 301}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", WIDE | {"type_vocab_size": 3}),
        ("gemma", GROUPED | {"head_dim": 24}),
        ("gemma2", GROUPED),
        ("gemma3_text", GROUPED | {"attention_bias": True}),
        ("gpt2", SIZES),
        ("gpt2", SIZES | {"n_inner": 136, "tie_word_embeddings": False}),
        ("gpt_bigcode", SIZES),
        ("gpt_bigcode", SIZES | {"multi_query": False}),
        ("gpt_neox", WIDE),
        ("llama", WIDE),
        (
            "llama",
            GROUPED
            | {
                "tie_word_embeddings": True,
                "attention_bias": True,
                "mlp_bias": True,
                "head_dim": 8,
            },
        ),
        ("mistral", GROUPED),
        ("mixtral", GROUPED | {"num_local_experts": 5}),
        ("nemotron", GROUPED),
        ("qwen2", GROUPED),
        ("qwen2_moe", ROUTED | {"shared_expert_intermediate_size": 40}),
        ("qwen3", GROUPED),
        ("qwen3_moe", ROUTED),
        ("starcoder2", GROUPED),
        ("starcoder2", GROUPED | {"use_bias": False}),
        ("t5", T5),
        ("t5", T5 | {"num_decoder_layers": 2, "feed_forward_proj": "gated-gelu"}),
    ],
)
def test_a_count_is_that_of_the_model_that_transformers_builds(tmp_path, family, settings):
    config = transformers.AutoConfig.for_model(family, **settings)
    config.save_pretrained(tmp_path)
    kind = {"bert": "AutoModel", "t5": "AutoModelForSeq2SeqLM"}.get(family, "AutoModelForCausalLM")
    with torch.device("meta"):
        built = getattr(transformers, kind).from_config(config)
    assert find_model(str(tmp_path)).parameters == built.num_parameters()


def test_a_multimodal_config_gives_its_text_model(tmp_path):
    text = {
        "model_type": "gemma3_text",
        "num_hidden_layers": 2,
        "hidden_size": 96,
        "intermediate_size": 136,
    }
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**text)
        )
    assert find_model(str(tmp_path)).parameters == built.num_parameters()


@pytest.mark.parametrize("model", ["tiny", "moe"])
def test_the_projects_model_is_counted_as_its_solver_builds_it(builtin, model):
    built = LMSolver(find_project().composer().compose([f"model={model}"]).cfg).model
    planned = plan(overrides=[f"model={model}"], gpus=2).record()
    assert planned["parameters"] == sum(weight.numel() for weight in built.parameters())


@pytest.mark.parametrize(
    "case",
    [
        "small gpus=1 seq_len=256 micro_batch=16",
        "small gpus=8 seq_len=512 tp=2 pp=2 sharding=zero3",
    ],
)
def test_the_lm_recipes_memory_is_that_of_torchs_tracker(builtin, monkeypatch, case):
    monkeypatch.syspath_prepend(REPOSITORY / "scripts")
    from planner_memory import SIZES, compare

    # Fake tensors are slow.
    monkeypatch.setitem(SIZES, "small", SIZES["small"].replace("layers=6", "layers=2"))
    expected, tracked = compare(case, find_project())
    assert expected == pytest.approx(tracked, rel=0.1)


def test_a_plan_imports_no_torch(builtin):
    code = (
        "import sys; from orchestrator.cli import main\n"
        "try: main()\n"
        "finally: assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", code, "plan", "--gpus", "2", "--write-grid", "trials"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "layouts fit" in done.stdout
